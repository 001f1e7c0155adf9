"""A second path to `torchrl.transforms`, with `TransformedEnv`."""

from torchrl import transforms as _transforms
from torchrl.envs.transformed import TransformedEnv
from torchrl.transforms import *  # noqa: F403

__all__ = ["TransformedEnv"]
__all__ += _transforms.__all__
