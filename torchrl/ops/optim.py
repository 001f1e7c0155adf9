"""Adam with gradient clipping, and Polyak averaging, each one native call over many of torch's own tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl.ops import _extension as ext


class AdamSlot(NamedTuple):
    parameter: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor
    group: int


class Adam:
    """The step of `torch.optim.Adam` and `AdamW`, after `clip_grad_norm_`."""

    def __init__(self, slots: Sequence[AdamSlot]) -> None:
        self._slots = slots
        self._written = [
            tensor for slot in slots for tensor in (slot.parameter, slot.exp_avg, slot.exp_avg_sq, slot.step)
        ]
        self._native = ext.native.Adam([_addresses(slot) for slot in slots])

    def step(self, groups: Sequence[tuple[Any, ...]], max_norm: float | None, marks: bool = True) -> None:
        """Each group is (lr, betas, eps, weight_decay, whether the decay is decoupled). See `Guard.mark_written`."""
        self._native.step(groups, max_norm or 0.0)
        if marks:
            ext.mark_written(self._written)


def _addresses(slot: AdamSlot) -> tuple[int, ...]:
    arrays = (ext.address(tensor, torch.float32, slot.parameter.shape) for tensor in slot[:4])
    return *arrays, ext.address(slot.step, torch.float32, 1), slot.parameter.numel(), slot.group


class Polyak:
    """`target.lerp_(source, tau)` for each pair."""

    def __init__(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        self._targets, self._sources = list(targets), list(sources)
        pairs = [
            (*(ext.address(tensor, torch.float32, target.shape) for tensor in (target, source)), target.numel())
            for target, source in zip(targets, sources, strict=True)
        ]
        self._native = ext.native.Polyak(pairs)

    def step(self, tau: float, marks: bool = True) -> None:
        ext.use_torch_threads()
        self._native.step(tau)
        if marks:
            ext.mark_written(self._targets)
