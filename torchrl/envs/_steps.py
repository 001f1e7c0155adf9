"""Gathers the steps of the general lane into one `[*B, T]` batch."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase, maybe_dense_stack
from torch import Tensor

from torchrl.data._layout import Layout, Path
from torchrl.ops.recording import StepWriter

_FIRST_CHUNK = 32


def _stacked_in_time(steps: list[TensorDictBase]) -> TensorDictBase:
    batch = maybe_dense_stack(steps, steps[0].ndim)
    batch.names = [*batch.names[:-1], "time"]
    return batch


class Steps:
    """Copies each step into tensors that are allocated once, or in growing chunks if the rollout may stop early.

    Steps that carry gradients or text, or that change their keys or shapes, are kept apart and stacked at the end.
    One object serves batch after batch, so that it works out their layout once.
    """

    _writer: StepWriter

    def __init__(self) -> None:
        self._layout: Layout | None = None

    def start(self, max_steps: int, may_stop_early: bool) -> None:
        self._left, self._next_size = max_steps, _FIRST_CHUNK if may_stop_early else max_steps
        self._chunks: list[list[Tensor]] = []
        self._used = self._size = 0
        self._apart: list[TensorDictBase] = []

    def append(self, step: TensorDictBase) -> None:
        if not self._apart:
            leaves = None if self._layout is None else self._layout.flatten(step)
            if not self._chunks and not (leaves and step.batch_size == self._batch_size):
                leaves = self._adopt(step)
            if leaves and self.append_leaves(leaves):
                return
        self._apart.append(step.clone())

    @property
    def paths(self) -> list[Path] | None:
        """The keys of the leaves that `append_leaves` takes. None if it takes none."""
        return None if self._apart or self._layout is None else self._layout.paths

    def append_leaves(self, leaves: list[Tensor]) -> bool:
        """False, and nothing is written, if the leaves are not like those of the steps before."""
        if self._used == self._size:
            self._allocate()
        is_written = self._writer.write(self._used, leaves)
        self._used += is_written
        return is_written

    def _adopt(self, step: TensorDictBase) -> list[Tensor] | None:
        self._layout, self._device = Layout.of(step), step.device
        self._batch_size: torch.Size = step.batch_size
        self._names = [*step.names, "time"]
        leaves = None if self._layout is None else self._layout.flatten(step)
        if leaves:
            self._writer = StepWriter(leaves, self._batch_size)
        return leaves

    def _allocate(self) -> None:
        self._size, self._used = min(self._next_size, self._left), 0
        self._left, self._next_size = self._left - self._size, 2 * self._size
        self._chunks.append(self._writer.allocate(self._size))

    def batch(self) -> TensorDictBase:
        layout, time = self._layout, len(self._batch_size)
        if self._apart:
            self._layout = None  # the next batch may differ from this one
        if layout is None or (len(self._chunks) == 1 and not self._used):
            return _stacked_in_time(self._apart)
        leaves = self._chunks[0]
        if len(self._chunks) > 1 or self._used < self._size:
            last = [tensor.narrow(time, 0, self._used) for tensor in self._chunks[-1]]
            leaves = [torch.cat(parts, time) for parts in zip(*self._chunks[:-1], last, strict=True)]
        written = layout.build(leaves, leaves[0].shape[: time + 1], self._device, self._names)
        return _stacked_in_time([*written.unbind(time), *self._apart]) if self._apart else written
