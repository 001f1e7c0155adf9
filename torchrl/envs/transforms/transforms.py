"""A second path to `torchrl.envs.transforms`."""

from torchrl.envs.transforms import *  # noqa: F403
from torchrl.envs.transforms import __all__ as __all__
from torchrl.transforms.base import _apply_to_composite as _apply_to_composite
