"""Ready algorithms. A recipe is a function from settings to a `Run`, with a YAML file of defaults and tuned values."""

from torchrl.algorithms._config import ConfigError, Settings
from torchrl.algorithms._registry import available, build, configure, load_policy

__all__ = ["ConfigError", "Settings", "available", "build", "configure", "load_policy"]
