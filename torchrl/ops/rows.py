"""Gathers and scatters rows across many tensors in one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl.ops import _extension as ext


class RowTable:
    """Tensors of any dtypes that share their first dimension. The table reads and writes their memory in place.

    Writes copy values, never gradients. A write that is refused changes nothing.
    """

    def __init__(self, columns: Sequence[Tensor]) -> None:
        if not columns or any(column.ndim == 0 or len(column) != len(columns[0]) for column in columns):
            shapes = [list(column.shape) for column in columns]
            raise ValueError(f"Expected one or more columns with the same first dimension, got shapes {shapes}.")
        self._columns = [column.detach() for column in columns]
        self._rows = len(columns[0])
        self._device = columns[0].device
        self._dtypes = [column.dtype for column in columns]
        self._row_shapes = [tuple(column.shape[1:]) for column in columns]
        self._row_bytes = [math.prod(column.shape[1:]) * column.element_size() for column in columns]
        self._is_plain = all(ext.is_plain(column) and column.is_contiguous() for column in columns)
        self._templates: dict[tuple[int, ...], tuple[list[tuple[int, ...]], list[Tensor]]] = {}

    def __len__(self) -> int:
        return self._rows

    def gather(self, index: Any, limit: int | None = None) -> list[Tensor]:
        """New tensors `column[index]`. Every index must be below `limit`, by default the number of rows."""
        index = ext.as_index(index, self._device)
        limit = self._rows if limit is None else min(limit, self._rows)
        if not (self._is_plain and ext.available()):
            ext.check_range(index, limit)
            return [column[index.flatten()].view(index.shape + column.shape[1:]) for column in self._columns]
        rows, count = list(map(torch.empty_like, self._like(index.shape)[1])), index.numel()
        ext.use_torch_threads()
        indices = ext.address(index, torch.int64, count)
        ext.native.gather_rows(_addresses(self._columns), self._row_bytes, limit, indices, count, _addresses(rows))
        return rows

    def scatter(self, index: Any, values: Sequence[Tensor]) -> None:
        """`column[index] = value` for each column. Of repeated indices the last wins."""
        index = ext.as_index(index, self._device)
        values, count = self._checked(values, index.shape), index.numel()
        if not self._can_copy_natively(values):
            index = index.flatten()
            ext.check_range(index, self._rows)
            winners = ext.last_occurrences(index)
            for column, value in zip(self._columns, values, strict=True):
                column[index] = value.detach().reshape(count, *column.shape[1:]).to(column.device)[winners]
            return
        ext.use_torch_threads()
        indices = ext.address(index, torch.int64, count)
        ext.native.scatter_rows(
            _addresses(self._columns), self._row_bytes, self._rows, indices, count, _addresses(values)
        )
        ext.mark_written(self._columns)

    def write(self, start: int, values: Sequence[Tensor], shape: Sequence[int], step: int = 1) -> None:
        """Writes values whose leading dimensions are `shape` to the rows `start`, `start + step`, and so on."""
        values, count = self._checked(values, shape), math.prod(shape)
        if count and not (start >= 0 and step >= 1 and start + (count - 1) * step < self._rows):
            raise IndexError(f"{count} rows from {start} in steps of {step} do not fit in {self._rows} rows.")
        if not self._can_copy_natively(values):
            for column, value in zip(self._columns, values, strict=True):
                column[start : start + count * step : step] = value.detach().reshape(count, *column.shape[1:]).clone()
            return
        ext.use_torch_threads()
        columns = _addresses(self._columns)
        ext.native.write_rows(columns, self._row_bytes, self._rows, start, step, count, _addresses(values))
        ext.mark_written(self._columns)

    def fits(self, values: Sequence[Tensor], shape: Sequence[int]) -> bool:
        """Whether `values` are one tensor for each column, of its dtype and of `shape` followed by its row shape."""
        try:
            return [v.shape for v in values] == self._like(shape)[0] and [v.dtype for v in values] == self._dtypes
        except AttributeError:
            return False

    def _like(self, shape: Sequence[int]) -> tuple[list[tuple[int, ...]], list[Tensor]]:
        """For rows with these leading dimensions: their shapes, and memoryless tensors for the quick `empty_like`."""
        shape = tuple(shape)
        if shape not in self._templates:
            if len(self._templates) > 16:
                self._templates.clear()
            shapes = [shape + row for row in self._row_shapes]
            templates = [
                torch.empty((), dtype=d, device="cpu").expand(s) for d, s in zip(self._dtypes, shapes, strict=True)
            ]
            self._templates[shape] = shapes, templates
        return self._templates[shape]

    def _checked(self, values: Sequence[Tensor], shape: Sequence[int]) -> list[Tensor]:
        if not self.fits(values, shape):
            expected = [(dtype, [*shape, *row]) for dtype, row in zip(self._dtypes, self._row_shapes, strict=True)]
            actual = [(v.dtype, list(v.shape)) if isinstance(v, Tensor) else type(v).__name__ for v in values]
            raise ValueError(f"Expected values {expected}, got {actual}.")
        return [value.contiguous() for value in values]

    def _can_copy_natively(self, values: list[Tensor]) -> bool:
        return self._is_plain and ext.available() and all(map(ext.is_plain, values))


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))
