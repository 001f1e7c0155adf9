"""Samplers choose which items a batch holds."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchrl._checks import one_of, whole_number
from torchrl.data.replay_buffers.storages import Storage
from torchrl.ops import MinTree, Priorities
from torchrl.ops._extension import as_index, check_range
from torchrl.ops.priorities import priority_masses

__all__ = ["PrioritizedSampler", "RandomSampler", "Sampler", "SamplerWithoutReplacement"]

_CPU = torch.device("cpu")


class Sampler:
    """Subclasses define `sample`. The buffer tells a sampler the flat positions of what it writes."""

    _rng: torch.Generator | None = None
    ran_out = False  # ends iteration over the buffer

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        """An index for `storage.get`, and further values to return with the batch."""
        raise NotImplementedError

    def add(self, index: int) -> None:
        """Called after one new item was written at `index`."""
        self.extend(torch.tensor([index]))

    def extend(self, index: Tensor) -> None:
        """Called after new items were written at `index`."""

    def _empty(self) -> None:
        """Called when the buffer is emptied."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class RandomSampler(Sampler):
    """Uniform, with replacement."""

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        return storage._unravel(torch.randint(len(storage), (batch_size,), generator=self._rng, device=_CPU)), {}


class SamplerWithoutReplacement(Sampler):
    """Visits each item once in a pass. A pass starts anew when the number of items changes.

    The last batch of a pass may be smaller, unless `drop_last`.
    """

    _size: int
    _remaining: Tensor

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle
        self._empty()

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        size, least = len(storage), batch_size if self.drop_last else 1
        if size < least:
            raise ValueError(f"With drop_last, batch_size ({batch_size}) cannot exceed the {size} stored items.")
        if size != self._size or len(self._remaining) < least:
            self._size = size
            self._remaining = torch.randperm(size, generator=self._rng) if self.shuffle else torch.arange(size)
        index, self._remaining = self._remaining[:batch_size], self._remaining[batch_size:]
        self.ran_out = len(self._remaining) < least
        return storage._unravel(index), {}

    def _empty(self) -> None:
        self._size, self._remaining, self.ran_out = 0, torch.arange(0), False

    def state_dict(self) -> dict[str, Any]:
        return {"size": self._size, "remaining": self._remaining.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._size, self._remaining = state["size"], state["remaining"].clone()


class PrioritizedSampler(Sampler):
    """Samples item i in proportion to `p = (priority + eps) ** alpha` (Schaul et al., arXiv 1511.05952).

    Returns `priority_weight`, `(p / smallest p) ** -beta`, in `dtype`. New items get the largest priority so far, or
    with `max_priority_within_buffer` the largest still stored. `reduction` merges an item's several priorities.
    """

    _REDUCTIONS = {"max": torch.amax, "min": torch.amin, "mean": torch.mean, "median": lambda x, dim: x.median(dim)[0]}

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        reduction: str = "max",
        max_priority_within_buffer: bool = False,
        device: Any = None,
    ) -> None:
        for name, value in {"alpha": alpha, "beta": beta, "eps": eps}.items():
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and non-negative, got {value}.")
        if not dtype.is_floating_point:
            raise ValueError(f"dtype is that of the weights, so it must be a float type, got {dtype}.")
        self._alpha, self.beta, self.eps, self.dtype = float(alpha), float(beta), float(eps), dtype
        self.reduction = one_of("reduction", reduction, self._REDUCTIONS)
        self.max_priority_within_buffer = max_priority_within_buffer
        self.max_capacity, self.device = whole_number("max_capacity", max_capacity), torch.device(device or _CPU)
        self._empty()

    @property
    def alpha(self) -> float:
        """Setting it applies to the stored priorities too."""
        return self._alpha

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        if not 0 <= alpha < math.inf:
            raise ValueError(f"alpha must be finite and non-negative, got {alpha}.")
        state, power = self.state_dict(), alpha / self._alpha if self._alpha else 1  # at 0, every p is 1
        self.load_state_dict({**state, "p": state["p"] ** power, "largest": self._largest**power, "alpha": alpha})

    def _empty(self) -> None:
        self._masses = Priorities(self.max_capacity)
        self._negated = MinTree(self.max_capacity) if self.max_priority_within_buffer else None
        self._largest = (1 + self.eps) ** self._alpha  # a p, not a raw priority
        self._filled = 0

    def _reserve(self, capacity: int) -> None:
        """Grows to `capacity`: a storage with several dimensions rounds its size up to whole rows."""
        if capacity > self.max_capacity:
            state, self.max_capacity = self.state_dict(), capacity
            self.load_state_dict(state)

    def _cover(self, storage: Storage) -> None:
        """Gives the default priority to items that reached the storage by another way than this sampler's buffer."""
        if self._filled < len(storage):
            self.extend(torch.arange(self._filled, len(storage)))

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        self._cover(storage)
        # Independent draws: stratified ones come sorted by slot, which would bias any part of the batch.
        uniform = torch.rand(batch_size, dtype=torch.float64, generator=self._rng, device=_CPU)
        index, weight = self._masses.draw(uniform, self.beta, self.dtype)
        return storage._unravel(index), {"priority_weight": weight if self.device == _CPU else weight.to(self.device)}

    def extend(self, index: Tensor) -> None:
        mass = self._largest
        if self._negated is not None:
            self._negated.update(index, math.inf)
            mass = -self._negated.min() if self._negated.min() < 0 else (1 + self.eps) ** self._alpha
            self._negated.update(index, -mass)
        self._filled = max(self._filled, self._masses.fill(index, mass) + 1)

    def _one_each(self, priority: Any, count: int) -> Tensor:
        """One priority for each of `count` items, from one for all, or from several for each."""
        if not isinstance(priority, Tensor):
            priority = torch.tensor(priority, dtype=torch.float64)
        if (size := priority.numel()) == count:
            return priority
        if size != 1 and (priority.ndim < 2 or len(priority) != count):
            raise ValueError(f"Expected one priority, or one for each of {count} items, got {list(priority.shape)}.")
        priority_masses(priority, self.eps, self._alpha)  # the reduction could hide a bad one
        if size == 1:
            return priority.reshape(1).repeat(count)
        return self._REDUCTIONS[self.reduction](priority.flatten(1).double(), 1)  # type: ignore[operator]

    def _check(self, priority: Tensor, count: int) -> None:
        """Raises what `update_priority` would for these priorities."""
        priority_masses(self._one_each(priority, count), self.eps, self._alpha)

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> None:
        """Sets the priorities of filled slots. After a bad index or priority, none has changed.

        An index with several dimensions needs its `storage`.
        """
        if storage is not None:
            self._cover(storage)
            index = flat_positions(storage, index)
        index = as_index(index, _CPU)
        priority = self._one_each(priority, index.numel())
        self._largest = max(self._largest, self._masses.update(index, priority, self.eps, self._alpha, self._filled))
        if self._negated is not None:
            self._negated.update(index, -self._masses[index])

    def state_dict(self) -> dict[str, Any]:
        return {"p": self._masses[: self._filled], "largest": self._largest, "alpha": self._alpha, "beta": self.beta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        size = len(state["p"])
        masses, slots = Priorities(max(size, self.max_capacity)), torch.arange(size)
        masses.update(slots, state["p"], eps=0, alpha=1, limit=size)
        self._largest, self._alpha, self.beta = state["largest"], float(state["alpha"]), state["beta"]
        self._masses, self._filled, self.max_capacity = masses, size, len(masses)
        if self._negated is not None:
            self._negated = MinTree(self.max_capacity)
            self._negated.update(slots, -state["p"])


def flat_positions(storage: Storage, index: Any) -> Any:
    """An index as `extend` and `sample` give it (`[..., ndim]`, or a tuple of tensors), as the sampler's positions."""
    if storage.ndim == 1:
        return index
    parts = index if isinstance(index, tuple) else as_index(index, _CPU).unbind(-1)
    if len(parts) != storage.ndim:
        raise IndexError(f"Expected {storage.ndim} coordinates for each item, got {len(parts)}.")
    positions = torch.tensor(0)
    for part, size in zip(parts, storage.shape, strict=True):
        part = as_index(part, _CPU)
        check_range(part, size)
        positions = positions * size + part
    return positions
