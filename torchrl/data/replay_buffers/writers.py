"""Writers choose where new items go."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection
from torch import Tensor
from torch.utils import _pytree as pytree

from torchrl.data.replay_buffers.storages import Storage
from torchrl.data.replay_buffers.storages.base import leading_shape

__all__ = ["RoundRobinWriter", "Writer"]


class Writer:
    """Puts items in a storage. Subclasses define `add` and `extend`, which return the rows written."""

    _storage: Storage
    _write_count = 0

    def __init__(self, compilable: bool = False) -> None:
        self._write_count = 0

    def register_storage(self, storage: Storage) -> None:
        self._storage = storage

    def add(self, data: Any) -> int:
        raise NotImplementedError

    def extend(self, data: Any) -> Tensor:
        raise NotImplementedError

    def _empty(self, empty_write_count: bool = True) -> None:
        if empty_write_count:
            self._write_count = 0

    def state_dict(self) -> dict[str, Any]:
        return {"write_count": self._write_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._write_count = state["write_count"]


class RoundRobinWriter(Writer):
    """Fills the storage in order, then overwrites the oldest items."""

    def __init__(self, compilable: bool = False) -> None:
        super().__init__()
        self._cursor = 0

    def add(self, data: Any) -> int:
        row = self._cursor
        self._storage.set(row, data)
        self._advance(1, self._storage._rows_for(()), tuple(self._storage.shape[1:]))
        return row

    def extend(self, data: Any) -> Tensor:
        storage, start = self._storage, self._cursor
        shape = leading_shape(data, storage.ndim)
        if 0 in shape:
            return torch.arange(0)
        count, capacity = shape[0], storage._rows_for(shape)
        rows = torch.from_numpy(np.arange(start, start + count, dtype=np.int64))  # quicker than torch.arange
        if start + count <= capacity:
            storage._set_run(start, shape, data)
        else:
            rows %= capacity
            # A batch longer than the storage overwrites its own beginning. Ascending rows leave no gap on the way.
            skipped = max(0, count - capacity)
            order = rows[skipped:].argsort() + skipped
            storage.set(rows[order], _reordered(data, order))
        self._advance(count, capacity, shape[1:])
        return rows

    def _advance(self, rows: int, capacity: int, inner: tuple[int, ...]) -> None:
        self._cursor = (self._cursor + rows) % capacity
        self._write_count += rows * math.prod(inner)

    def _empty(self, empty_write_count: bool = True) -> None:
        super()._empty(empty_write_count)
        self._cursor = 0

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "cursor": self._cursor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        # The storage may differ in size from the one that was saved. While it has room, nothing is overwritten.
        filled, capacity = self._storage.shape[0], self._storage._rows_for(())
        self._cursor = state["cursor"] % capacity if filled == capacity else filled


def _reordered(data: Any, order: Tensor) -> Any:
    if isinstance(data, list):
        return [data[i] for i in order.tolist()]
    return pytree.tree_map(lambda leaf: leaf[order], data, is_leaf=is_tensor_collection)
