"""How a fast lane is chosen, and dropped again as soon as what it was built from changes.

A lane's builder inspects what the user made, tells a `Guard` what it relied on, and raises `Unsupported` at the first
thing that it cannot reproduce. `Lane` keeps the outcome for as long as the guard holds.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from torchrl.ops import _extension

__all__ = ["Explanation", "explain"]

T = TypeVar("T")

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in _HOOKS]
_HARMLESS_OVERRIDES = {"__init__", "__repr__", "extra_repr", "reset_parameters"}
_training_flags = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class Unsupported(Exception):
    """Says what keeps a fast lane from being taken."""


class Guard:
    """A record of objects and tensors, which can tell in microseconds whether any has changed since."""

    def __init__(self) -> None:
        self._containers: list[Any] = list(_GLOBAL_HOOKS)
        self._tensors: list[Tensor] = []
        self._trained: list[Tensor] = []
        self._probes: list[Callable[[], Any]] = []
        self._watched: set[int] = set()

    def container(self, container: dict | list) -> None:
        """Relies on the items of a dict or list."""
        if id(container) not in self._watched:
            self._watched.add(id(container))
            self._containers.append(container)

    def attributes(self, owner: object) -> None:
        """Relies on an object's attributes, and on the items of those that are its settings."""
        self.container(vars(owner))
        for name, value in vars(owner).items():
            if isinstance(value, dict | list) and (name in _HOOKS or "hook" not in name):
                self.container(value)

    def stock(self, owner: object, base: type, may_replace: str | None = None) -> None:
        """Relies on `owner` behaving exactly as `base` does: no override, no patched method, no hook."""
        name = type(owner).__name__
        if not isinstance(owner, base):
            raise Unsupported(f"{name} is not a kind of {base.__name__}")
        layers = [vars(cls) for cls in type(owner).__mro__ if cls not in base.__mro__]
        for attribute, value in (item for layer in layers for item in layer.items()):
            is_code = callable(value) or hasattr(value, "__get__")
            if is_code and attribute not in _HARMLESS_OVERRIDES and any(attribute in vars(c) for c in base.__mro__):
                raise Unsupported(f"{name} overrides {attribute}")
        self.attributes(owner)
        for attribute, value in vars(owner).items():
            if attribute != may_replace and callable(value) and callable(getattr(base, attribute, None)):
                raise Unsupported(f"{name}.{attribute} has been replaced")
        if isinstance(owner, nn.Module) and (any(_GLOBAL_HOOKS) or any(getattr(owner, hooks) for hooks in _HOOKS)):
            raise Unsupported(f"{name} has a hook")

    def tensor(self, tensor: Tensor, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """Relies on the shape and the place of `tensor`'s memory. Returns an alias that keeps that memory alive."""
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            self.probe(lambda: type(tensor))
            raise Unsupported(f"{name} is lazy and has not been called yet")
        if not _extension.is_plain(tensor):
            self.probe(lambda: tensor.device)
            raise Unsupported(f"{name} is not a plain tensor on the CPU")
        self._tensors.append(tensor)
        if tensor.dtype is not dtype or not tensor.is_contiguous():
            raise Unsupported(f"{name} is not contiguous {dtype}")
        return tensor.detach()

    def trained(self, parameter: Tensor, name: str) -> None:
        """Relies on `parameter` taking a gradient that nothing intercepts."""
        self._trained.append(parameter)
        requires_grad, *hooks = _training_flags(parameter)
        for registered in hooks:
            if registered is not None:
                self.container(registered)
        if not requires_grad or any(hooks):
            raise Unsupported(f"{name} has a hook" if requires_grad else f"{name} is frozen")

    def probe(self, read: Callable[[], Any]) -> None:
        """Relies on `read()` giving an equal value each time."""
        self._probes.append(read)

    def mark_written(self) -> None:
        """Tells autograd that the tensors change. One call covers all writes until user code next runs."""
        _extension.mark_written(self._tensors)

    def _values(self) -> tuple[Any, ...]:
        return (
            _extension.native.fingerprint(self._tensors, True),
            list(map(_training_flags, self._trained)),
            [read() for read in self._probes],
        )

    def seal(self) -> None:
        self._items = _extension.native.snapshot(self._containers)
        self._sealed_values = self._values()

    def holds(self) -> bool:
        return _extension.native.unchanged(self._containers, self._items) and self._values() == self._sealed_values


# A number that stands for the shapes and dtypes of a list of tensors, and for which are None. Only lanes call it.
fingerprint: Callable[[list[Any]], int] = _extension.native and _extension.native.fingerprint


def why_lanes_are_off() -> str | None:
    """What rules out every fast lane at this moment, if anything."""
    if not _extension.available():
        return "the extension is not loaded" if _extension.native is None else "torch is tracing or transforming ops"
    if _extension.native.lanes_are_switched_off():
        return "TORCHRL_FAST=0"
    if torch.is_autocast_enabled("cpu") or torch.is_anomaly_enabled() or torch._C._len_torch_function_stack():
        return "autocast, anomaly detection or a torch function mode (such as a default device) is on"
    return None


class Lane(Generic[T]):
    """Caches a fast lane, or the reason that there is none. A copy of it starts empty."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._guard: Guard | None = None
        self._built: T | None = None
        self._refusal: str | None = None
        self._key: Any = None

    def __reduce__(self) -> tuple:
        return Lane, ()

    def get(self, build: Callable[[Guard], T], key: Any = None) -> T | None:
        """The lane, rebuilt if its guard or `key` has changed. None means the general lane, and `reason` says why."""
        if torch.compiler.is_compiling():
            return None
        self.reason = why_lanes_are_off()
        if self.reason is not None:
            return None
        if self._guard is None or key != self._key or not self._guard.holds():
            guard, self._guard, self._built, self._refusal = Guard(), None, None, None
            try:
                # A lane's arrays outlive the caller's inference mode.
                with torch.inference_mode(False), torch.no_grad():
                    self._built = build(guard)
            except Unsupported as refusal:
                self._refusal = str(refusal)
            guard.seal()
            self._guard, self._key = guard, key
        self.reason = self._refusal
        return self._built

    @property
    def guard(self) -> Guard:
        """That of the latest `get`."""
        assert self._guard is not None
        return self._guard


@dataclass(frozen=True)
class Explanation:
    """Which lane `subject` takes, and what keeps it from a faster one."""

    subject: str
    lane: str
    obstacles: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join([f"{self.subject}: {self.lane}", *(f"  {obstacle}" for obstacle in self.obstacles)])

    __repr__ = __str__


def explain(subject: Any) -> Explanation:
    """Says which lane an env, collector, loss, learner or run takes, and what keeps it from a faster one."""
    if not hasattr(type(subject), "_explain"):
        raise TypeError(f"explain takes an env, a collector, a loss, a Learner or a Run, got {type(subject).__name__}.")
    return subject._explain()
