"""Storages that keep one tensor for each key."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from tensordict import is_tensor_collection
from torch import Tensor
from torch.utils import _pytree as pytree

from torchrl._checks import whole_number
from torchrl.data.replay_buffers.storages.base import Storage, leading_shape, stack_items
from torchrl.data.replay_buffers.storages.schema import Schema, as_tensor
from torchrl.ops import RowTable


class TensorStorage(Storage):
    """Keeps items in the memory of `storage`: a TensorDict, a tensor or a pytree of tensors, which counts as filled.

    The first `ndim` dimensions index items, and writes advance along the first. `device="auto"` takes the data's.
    A write must have the stored keys and shapes, and values that the stored dtypes can hold; else nothing is written.
    """

    def __init__(
        self, storage: Any, max_size: int | None = None, *, device: Any = "cpu", ndim: int = 1, compilable: bool = False
    ) -> None:
        self.ndim = whole_number("ndim", ndim)
        self.device = device if device == "auto" else torch.device(device or "cpu")
        self._table: RowTable | None = None
        self._inner: tuple[int, ...] = ()  # the dimensions of the storage after the first
        self._filled_rows = 0
        if storage is None:
            super().__init__(max_size)  # type: ignore[arg-type]
            return
        shape = leading_shape(storage, self.ndim)
        if max_size not in (None, math.prod(shape)):
            raise ValueError(f"max_size is {max_size}, but the storage has {math.prod(shape)} items.")
        super().__init__(math.prod(shape))
        schema = Schema.of(storage, self.ndim)
        leaves = schema.flatten(storage)
        self._adopt(schema, [leaf.detach().flatten(0, self.ndim - 1) for leaf in leaves], shape[1:])
        self._filled_rows = shape[0]

    def _adopt(self, schema: Schema, columns: list[Tensor], inner: tuple[int, ...]) -> None:
        self._schema, self._columns, self._table, self._inner = schema, columns, RowTable(columns), inner
        self.device, self.max_size = columns[0].device, len(columns[0])

    def _allocate(self, name: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        # Untouched pages cost no memory, and rows that were never written cannot be read.
        return torch.empty(shape, dtype=dtype, device=device)

    def _initialise(self, batch: Any, shape: tuple[int, ...]) -> None:
        inner = shape[1:] if self.ndim > 1 else ()
        schema, size = Schema.of(batch, len(shape)), self._rows_for((0, *inner)) * math.prod(inner)
        leaves = schema.flatten(batch)
        device = leaves[0].device if self.device == "auto" else self.device
        with torch.inference_mode(False):
            columns = [
                self._allocate(name, (size, *leaf.shape[len(shape) :]), leaf.dtype, device)
                for name, leaf in zip(schema.names, leaves, strict=True)
            ]
        self._adopt(schema, columns, inner)

    @property
    def initialized(self) -> bool:
        return self._table is not None

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self._filled_rows, *self._inner])

    def __len__(self) -> int:
        return self._filled_rows * math.prod(self._inner)

    def _rows_for(self, shape: tuple[int, ...]) -> int:
        return -(-self.max_size // math.prod(self._inner if self.initialized else shape[1:]))

    @property
    def _storage(self) -> Any:
        """A view of the whole storage, unfilled rows included."""
        shape = torch.Size([self._rows_for(()), *self._inner])
        view = self._schema.build([column.unflatten(0, shape) for column in self._columns], shape, self.device)
        return view.lock_() if is_tensor_collection(view) else view

    def _collate(self, items: Any) -> Any:
        return items

    def _positions(self, index: Any) -> Tensor:
        if self.ndim == 1 and isinstance(index, numbers.Integral):
            return torch.tensor(int(index) + len(self) if -len(self) <= int(index) < 0 else index)
        return super()._positions(index)

    def get(self, index: Any) -> Any:
        """A copy of the items at `index`. Negative indices count from the end of the filled part."""
        if self._table is None:
            raise IndexError("The storage is empty.")
        if self.ndim == 1 and type(index) is Tensor and index.dtype is torch.int64:
            try:
                return self._schema.build(self._table.gather(index, self._filled_rows), index.shape, self.device)
            except IndexError:
                pass  # it may be negative, and still valid
        positions = self._positions(index)
        return self._schema.build(self._table.gather(positions, len(self)), positions.shape, self.device)

    def set(self, cursor: Any, data: Any) -> None:
        """Writes at an int, a slice or a tensor of rows. Writes may extend the filled part, but leave no gap in it."""
        if isinstance(data, list) and not isinstance(cursor, numbers.Integral):
            data = stack_items(data)
        elif not is_tensor_collection(data):
            data = pytree.tree_map(as_tensor, data)
        if isinstance(cursor, tuple):
            positions = self._positions(cursor)
            return self._require_table().scatter(positions, self._conformed(data, positions.shape))
        if self._table is None:
            if isinstance(cursor, numbers.Integral) and self.ndim > 1:
                raise ValueError(f"The first write to a storage with ndim={self.ndim} must be a batch: use `extend`.")
            self._initialise(data, () if isinstance(cursor, numbers.Integral) else leading_shape(data, self.ndim))
        if isinstance(cursor, slice) and cursor.step is None and 0 <= (cursor.start or 0) < (cursor.stop or 0):
            return self._write_run(cursor.start or 0, cursor.stop, (cursor.stop - (cursor.start or 0),), data)
        if isinstance(cursor, numbers.Integral) and int(cursor) >= 0:
            return self._write_run(int(cursor), int(cursor) + 1, (), data)
        self._write_rows(cursor, data)

    def _require_table(self) -> RowTable:
        if self._table is None:
            raise IndexError("The storage is empty.")
        return self._table

    def _write_run(self, start: int, stop: int, shape: tuple[int, ...], data: Any) -> None:
        if start > self._filled_rows:
            raise IndexError(f"Cannot write at {start}: only {self._filled_rows} rows are filled.")
        shape += self._inner
        self._require_table().write(start * math.prod(self._inner), self._conformed(data, shape), shape)
        self._filled_rows = max(self._filled_rows, stop)

    def _write_rows(self, cursor: Any, data: Any) -> None:
        rows = torch.arange(self._filled_rows)[cursor] if isinstance(cursor, slice) else torch.as_tensor(cursor).cpu()
        if rows.dtype is torch.bool:
            rows = torch.arange(self._filled_rows)[rows]
        rows = rows.where(rows >= 0, rows + self._filled_rows)
        new = rows[rows >= self._filled_rows].unique()
        if len(new) and new[-1] != self._filled_rows + len(new) - 1:
            raise IndexError(f"Cannot write at {int(new[-1])}: only {self._filled_rows} rows are filled.")
        width = math.prod(self._inner)
        positions = (rows[..., None] * width + torch.arange(width)).view(rows.shape + self._inner)
        self._require_table().scatter(positions, self._conformed(data, positions.shape))
        self._filled_rows += len(new)

    def _conformed(self, data: Any, shape: tuple[int, ...]) -> list[Tensor]:
        """The leaves of `data` in the stored dtypes, or an error that names the first that does not fit."""
        leaves = self._schema.flatten(data)
        if self._require_table().fits(leaves, shape):
            return leaves
        for position, (name, column) in enumerate(zip(self._schema.names, self._columns, strict=True)):
            leaf, expected = leaves[position], [*shape, *column.shape[1:]]
            if not isinstance(leaf, Tensor) or list(leaf.shape) != expected:
                actual = f"shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else type(leaf).__name__
                raise ValueError(f"Cannot write {name!r}: expected shape {expected}, got {actual}.")
            leaves[position] = cast = leaf.to(column.dtype)
            if leaf.is_floating_point() and cast.is_floating_point():
                lossless = torch.equal(leaf.isfinite(), cast.isfinite())  # rounding is fine, overflow is not
            else:
                lossless = torch.equal(cast.to(leaf.dtype), leaf) and torch.equal(cast.double(), leaf.double())
            if not lossless:
                raise ValueError(
                    f"Cannot write {name!r}: it is stored as {column.dtype}, and these {leaf.dtype} values would change."
                )
        return leaves

    def _empty(self) -> None:
        self._filled_rows = 0

    def state_dict(self) -> dict[str, Any]:
        """A copy of the filled part."""
        return {"items": self.get(slice(None)) if len(self) else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rows = 0 if state["items"] is None else leading_shape(state["items"], 1)[0]
        if rows:
            self.set(slice(0, rows), state["items"])
        self._filled_rows = rows


class LazyTensorStorage(TensorStorage):
    """A `TensorStorage` for `max_size` items, which takes its keys, shapes and dtypes from the first write."""

    def __init__(self, max_size: int, *, device: Any = "cpu", ndim: int = 1, compilable: bool = False) -> None:
        super().__init__(None, max_size, device=device, ndim=ndim)
