"""Finds recipes by name. Each is a module here, with a YAML file beside it."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

from torchrl._checks import suggestion
from torchrl.algorithms._config import ConfigError, Settings, compose_settings
from torchrl.trainers import Run


def _names() -> list[str]:
    return sorted(path.stem for path in Path(__file__).parent.glob("[!_]*.yaml"))


def _recipe(name: str) -> ModuleType:
    if name not in _names():
        raise ConfigError(f"There is no algorithm {name!r}.{suggestion(name, _names())} Known: {', '.join(_names())}.")
    return importlib.import_module(f"torchrl.algorithms.{name}")


def available() -> dict[str, str]:
    """The name of each algorithm, with a line that describes it."""
    return {name: (_recipe(name).__doc__ or "").split("\n")[0] for name in _names()}


def configure(name: str, overrides: Sequence[str] = ()) -> Settings:
    """The checked settings of an algorithm: its defaults, the values tuned for the env, the preset, then `overrides`.

    Overrides are written as on the command line, such as `["env=Acrobot-v1", "lr=1e-3"]`.
    """
    return compose_settings(name, _recipe(name).RecipeSettings, overrides)


def build(settings: Settings) -> Run:
    """A new run. This seeds torch's generator; `threads` and `run_dir` are the caller's to apply."""
    torch.manual_seed(settings.seed)
    return _recipe(settings.algorithm).build(settings)
