"""Samplers choose which items a batch holds."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl._checks import one_of
from torchrl.data.replay_buffers.storages import Storage
from torchrl.ops import MinTree, SumTree

__all__ = ["PrioritizedSampler", "RandomSampler", "Sampler", "SamplerWithoutReplacement"]


class Sampler:
    """Subclasses define `sample`. The buffer tells a sampler the flat positions of what it writes."""

    _rng: torch.Generator | None = None
    ran_out = False  # ends iteration over the buffer

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        """An index for `storage.get`, and further values to return with the batch."""
        raise NotImplementedError

    def add(self, index: int) -> None:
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
        return storage._unravel(torch.randint(len(storage), (batch_size,), generator=self._rng, device="cpu")), {}


class SamplerWithoutReplacement(Sampler):
    """Visits each item once in a pass. A pass starts anew when the number of items changes.

    The last batch of a pass may be smaller, unless `drop_last`.
    """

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
        self.alpha, self.beta, self.eps, self.dtype = alpha, beta, eps, dtype
        self.reduction = one_of("reduction", reduction, self._REDUCTIONS)
        self.max_priority_within_buffer = max_priority_within_buffer
        self.max_capacity, self.device = max_capacity, torch.device(device or "cpu")
        self._empty()

    def _empty(self) -> None:
        self._sums, self._mins = SumTree(self.max_capacity), MinTree(self.max_capacity)
        self._negated = MinTree(self.max_capacity) if self.max_priority_within_buffer else None
        self._largest: float | None = None  # like the trees, it holds p, not the raw priority
        self._filled = 0

    def _reserve(self, capacity: int) -> None:
        """Grows to `capacity`: a storage with several dimensions rounds its size up to whole rows."""
        if capacity > self.max_capacity:
            state, self.max_capacity = self.state_dict(), capacity
            self.load_state_dict(state)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        if self._filled < len(storage):  # items that were there before the buffer was
            self.extend(torch.arange(self._filled, len(storage)))
        index = self._sums.search_stratified(torch.rand(batch_size, dtype=torch.float64, generator=self._rng))
        weight = torch.from_numpy((self._mins.min() / self._sums[index].numpy()) ** self.beta)
        return storage._unravel(index), {"priority_weight": weight.to(self.device, self.dtype)}

    def extend(self, index: Tensor) -> None:
        if not len(index):
            return
        if self._negated is not None:
            self._negated.update(index, math.inf)
            self._largest = -self._negated.min() if self._negated.min() < 0 else None
        self._store(index, np.full(len(index), self._largest or (1 + self.eps) ** self.alpha))
        self._filled = max(self._filled, int(index.numpy().max()) + 1)

    def checked_priority(self, priority: Any, count: int) -> np.ndarray:
        """One p for each of `count` items. Raises if a priority is NaN, infinite or negative."""
        priority = torch.as_tensor(priority, dtype=torch.float64)
        if priority.numel() not in (1, count):
            if priority.ndim < 2 or len(priority) != count:
                raise ValueError(
                    f"Expected one priority, or one for each of {count} items, got {list(priority.shape)}."
                )
            _largest_valid(priority.numpy(force=True))
            priority = self._REDUCTIONS[self.reduction](priority.flatten(1), 1)  # type: ignore[operator]
        values = priority.numpy(force=True).reshape(-1)
        if count and (_largest_valid(values) + self.eps) > 1e290 ** (1 / max(self.alpha, 1)):
            raise ValueError(f"A priority of {values.max()} is too large: their sum would overflow.")
        values = (values + self.eps) ** self.alpha
        return values if len(values) == count else values.repeat(count)

    def update_priority(self, index: Any, priority: Any) -> None:
        """Sets the priorities of filled slots. After a bad index or priority, none has changed."""
        index = torch.as_tensor(index).reshape(-1).cpu()
        values = self.checked_priority(priority, len(index))
        if not len(index):
            return
        slots = index.numpy()
        if slots.min() < 0 or slots.max() >= self._filled:
            bad = slots[(slots < 0) | (slots >= self._filled)][0]
            raise IndexError(f"Cannot set the priority at index {bad}: {self._filled} slots are filled.")
        self._store(index, values)
        self._largest = max(self._largest or 0.0, float(values.max()))

    def _store(self, index: Tensor, values: np.ndarray) -> None:
        tensor = torch.from_numpy(values)
        self._sums.update(index, tensor)
        # An item that can never be sampled must not set the scale of the weights.
        self._mins.update(index, tensor if values.all() else tensor.where(tensor > 0, math.inf))
        if self._negated is not None:
            self._negated.update(index, -tensor)

    def state_dict(self) -> dict[str, Any]:
        return {"p": self._sums[: self._filled], "largest": self._largest, "alpha": self.alpha, "beta": self.beta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["p"]) > self.max_capacity:
            raise ValueError(f"{len(state['p'])} saved priorities do not fit in a sampler of {self.max_capacity}.")
        self._empty()
        self._store(torch.arange(len(state["p"])), state["p"].numpy())
        self._filled, self._largest, self.alpha, self.beta = (
            len(state["p"]),
            state["largest"],
            state["alpha"],
            state["beta"],
        )


def _largest_valid(priorities: np.ndarray) -> float:
    largest = priorities.max()
    if not (priorities.min() >= 0 and largest < math.inf):
        bad = priorities[~((priorities >= 0) & np.isfinite(priorities))][0]
        raise ValueError(f"A priority must be finite and non-negative, got {bad}.")
    return largest
