"""Gathers the steps of the general lane into one `[*B, T]` batch."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase, maybe_dense_stack
from torch import Tensor

from torchrl.data._layout import Layout
from torchrl.ops import RowTable

_FIRST_CHUNK = 32


def with_time_name(batch: TensorDictBase) -> TensorDictBase:
    batch.names = [*batch.names[:-1], "time"]
    return batch


class Steps:
    """Copies each step into tensors that are allocated once, or in growing chunks if the rollout may stop early.

    Steps that carry gradients or text, or that change their keys or shapes, are kept apart and stacked at the end.
    """

    def __init__(self, max_steps: int, may_stop_early: bool) -> None:
        self._left, self._next_size = max_steps, _FIRST_CHUNK if may_stop_early else max_steps
        self._chunks: list[list[Tensor]] = []
        self._used = self._size = 0
        self._layout: Layout | None = None
        self._apart: list[TensorDictBase] = []

    def append(self, step: TensorDictBase) -> None:
        if self._apart or not self._write(step):
            self._apart.append(step.clone())

    def _write(self, step: TensorDictBase) -> bool:
        if not self._chunks:
            self._layout, self._batch_size, self._device = Layout.of(step), step.batch_size, step.device
        leaves = self._layout and self._layout.flatten(step)
        if not leaves or (torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", True) for leaf in leaves)):
            return False
        if self._chunks and not self._table.fits(leaves, self._batch_size):
            return False
        if self._used == self._size:
            self._allocate(leaves)
        self._table.write(self._used, leaves, self._batch_size, step=self._size)
        self._used += 1
        return True

    def _allocate(self, leaves: list[Tensor]) -> None:
        self._size, self._used, time = min(self._next_size, self._left), 0, len(self._batch_size)
        self._left, self._next_size = self._left - self._size, 2 * self._size
        chunk = [leaf.new_empty((*self._batch_size, self._size, *leaf.shape[time:])) for leaf in leaves]
        self._chunks.append(chunk)
        self._table: RowTable = RowTable([tensor.flatten(0, time) for tensor in chunk])

    def batch(self) -> TensorDictBase:
        if self._layout is None or not self._chunks:
            return with_time_name(maybe_dense_stack(self._apart, self._apart[0].ndim))
        time = len(self._batch_size)
        leaves = self._chunks[0]
        if len(self._chunks) > 1 or self._used < self._size:
            last = [tensor.narrow(time, 0, self._used) for tensor in self._chunks[-1]]
            leaves = [torch.cat(parts, time) for parts in zip(*self._chunks[:-1], last, strict=True)]
        written = self._layout.build(leaves, leaves[0].shape[: time + 1], self._device, [*[None] * time, "time"])
        if not self._apart:
            return written
        return with_time_name(maybe_dense_stack([*written.unbind(time), *self._apart], time))
