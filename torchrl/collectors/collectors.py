"""The path that old scripts import collectors from."""

from torchrl._aliases import old_names
from torchrl.collectors.collector import BaseCollector, Collector

__all__ = ["BaseCollector", "Collector"]

__getattr__ = old_names(__name__)
