"""What `spec.space` holds."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(eq=False)
class ContinuousBox:
    """Bounds, each with the shape of the spec."""

    low: Tensor
    high: Tensor

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ContinuousBox) and torch.equal(self.low, other.low) and torch.equal(self.high, other.high)
        )


@dataclass
class CategoricalBox:
    """`n` choices."""

    n: int


DiscreteBox = CategoricalBox


@dataclass
class BinaryBox:
    """`n` bits."""

    n: int


class BoxList(list[CategoricalBox]):
    """One box for each of several choices."""

    @property
    def boxes(self) -> list[CategoricalBox]:
        return list(self)
