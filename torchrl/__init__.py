"""Reinforcement learning for PyTorch: an independent, fast implementation of TorchRL's API."""

import importlib
from types import ModuleType

from torchrl import ops
from torchrl._utils import (
    KeyDependentDefaultDict,
    auto_unwrap_transformed_env,
    compile_with_warmup,
    implement_for,
    logger,
    prod,
    seed_generator,
    set_auto_unwrap_transformed_env,
    timeit,
)
from torchrl._version import __version__
from torchrl.ops.lanes import explain

__all__ = [
    "KeyDependentDefaultDict",
    "__version__",
    "auto_unwrap_transformed_env",
    "compile_with_warmup",
    "explain",
    "implement_for",
    "logger",
    "ops",
    "prod",
    "seed_generator",
    "set_auto_unwrap_transformed_env",
    "timeit",
]

_PACKAGES = ("algorithms", "collectors", "data", "envs", "modules", "objectives", "record", "trainers", "transforms")


def __getattr__(name: str) -> ModuleType:
    if name in _PACKAGES:
        return importlib.import_module(f"torchrl.{name}")
    raise AttributeError(f"module 'torchrl' has no attribute {name!r}")
