"""The arithmetic of prioritized replay (Schaul et al., arXiv 1511.05952), one native call for each step."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchrl.ops import _extension as ext
from torchrl.ops.trees import MinTree, SumTree

_CPU = torch.device("cpu")
_LARGEST_MASS = 1e290  # no number of these can overflow the total


def priority_masses(priority: Tensor, eps: float, alpha: float) -> Tensor:
    """`(priority + eps) ** alpha` in float64. Raises if a priority is NaN, infinite, negative or too large."""
    priority = priority.detach().to(_CPU, torch.float64)
    mass = (priority + eps) ** alpha
    for rule, valid in (
        ("finite and non-negative", (priority >= 0) & priority.isfinite()),
        ("small enough to be summed", mass <= _LARGEST_MASS),
    ):
        if not valid.all():
            raise ValueError(f"A priority must be {rule}, got {priority[~valid][0].item():g}.")
    return mass


class Priorities:
    """A mass for each of `capacity` slots, all 0 at first, on the CPU. A call that is refused changes nothing."""

    def __init__(self, capacity: int) -> None:
        self._sums, self._mins = SumTree(capacity), MinTree(capacity)

    def __len__(self) -> int:
        return len(self._sums)

    def __getitem__(self, index: Any) -> Tensor:
        """A copy of the masses at `index`."""
        return self._sums[index]

    def update(self, index: Any, priority: Tensor, eps: float, alpha: float, limit: int) -> float:
        """Sets the masses at `index`, all below `limit`, to `(priority + eps) ** alpha`. Returns the largest of them.

        `priority` has one element for each index. Of repeated indices the last wins.
        """
        index, limit = ext.as_index(index, _CPU), min(limit, self._sums._capacity)
        count, dtype = index.numel(), priority.dtype
        if priority.numel() != count:
            raise ValueError(f"Expected {count} priorities, got shape {list(priority.shape)}.")
        if ext.available() and dtype in ext.KERNELS:
            arrays = ext.addresses((index, priority), (torch.int64, dtype), (index.shape, priority.shape))
            if arrays is not None:
                return ext.KERNELS[dtype].update_priorities(*self._trees(), limit, *arrays, count, eps, alpha)
        ext.check_range(index, limit)
        mass = priority_masses(priority, eps, alpha)
        self._store(index, mass.reshape(index.shape))
        return mass.max().item() if count else 0.0

    def fill(self, index: Any, mass: float) -> int:
        """Sets the masses at `index` to `mass`. Returns the largest index, or -1 if there is none."""
        index = ext.as_index(index, _CPU)
        if ext.available() and (arrays := ext.addresses((index,), (torch.int64,), (index.shape,))):
            return ext.native.fill_priorities(*self._trees(), self._sums._capacity, *arrays, index.numel(), mass)
        self._store(index, torch.full_like(index, mass, dtype=torch.float64))
        return int(index.max()) if index.numel() else -1

    def draw(self, uniform: Tensor, beta: float, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """For each number in [0, 1), a slot in proportion to its mass, and the weight `(least mass / mass) ** beta`."""
        if ext.available() and dtype in ext.KERNELS:
            arrays = ext.addresses((uniform,), (torch.float64,), (uniform.shape,))
            if arrays is not None:
                index, weight = torch.empty_like(uniform, dtype=torch.int64), torch.empty_like(uniform, dtype=dtype)
                ext.use_torch_threads()
                results = index.data_ptr(), weight.data_ptr()
                ext.KERNELS[dtype].draw_by_priority(*self._trees(), *arrays, uniform.numel(), beta, *results)
                return index, weight
        index = self._sums.search(uniform.double() * self._sums.total())
        return index, ((self._mins.min() / self._sums[index]) ** beta).to(dtype)

    def _trees(self) -> tuple[int, int, list[int]]:
        return self._sums._address(), self._mins._address(), self._sums._offsets

    def _store(self, index: Tensor, mass: Tensor) -> None:
        self._sums.update(index, mass)
        # An item that can never be drawn must not set the scale of the weights.
        self._mins.update(index, mass.where(mass > 0, math.inf))
