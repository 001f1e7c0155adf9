"""Copies the tensors of one step after another into a batch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl.ops import _extension as ext

_contiguous_like = functools.partial(torch.empty_like, memory_format=torch.contiguous_format)
_form = operator.attrgetter("shape", "dtype", "device")
_requires_grad = operator.attrgetter("requires_grad")


class StepWriter:
    """Fills new tensors `[*B, T, ...]` with steps whose tensors are like `leaves`, each `[*B, ...]`."""

    def __init__(self, leaves: Sequence[Tensor], batch_size: torch.Size) -> None:
        self._time, self._envs = len(batch_size), batch_size.numel()
        self._forms = list(map(_form, leaves))
        self._shapes, self._dtypes, _ = zip(*self._forms, strict=True)
        self._row_bytes = [shape[self._time :].numel() * dtype.itemsize for shape, dtype, _ in self._forms]
        self._has_rows = all(ext.is_plain(leaf) and not leaf.is_complex() for leaf in leaves)
        self._steps = -1

    def allocate(self, steps: int) -> list[Tensor]:
        """New tensors for `steps` steps, which `write` fills from now on."""
        if steps != self._steps:
            # Tensors with no memory of their own, since `empty_like` parses fewer arguments than `empty`.
            time, self._steps = self._time, steps
            self._templates = [
                torch.empty((), dtype=dtype, device=device).expand(*shape[:time], steps, *shape[time:])
                for shape, dtype, device in self._forms
            ]
        self._columns = list(map(_contiguous_like, self._templates))
        is_native = self._has_rows and ext.available()
        self._addresses = list(map(Tensor.data_ptr, self._columns)) if is_native else None
        if is_native:
            ext.use_torch_threads()
        return list(self._columns)

    def write(self, step: int, leaves: Sequence[Tensor]) -> bool:
        """False, and nothing is written, if the leaves differ from the first ones or carry a gradient."""
        sources = self._addresses and ext.addresses(leaves, self._dtypes, self._shapes)
        if sources and not any(map(_requires_grad, leaves)):
            steps, envs = self._steps, self._envs
            sizes = self._row_bytes  # the strides too, since the columns are contiguous
            ext.native.write_rows(self._addresses, sizes, sizes, envs * steps, step, steps, envs, sources)
            return True
        if not all(isinstance(leaf, Tensor) and not leaf.is_nested for leaf in leaves):
            return False
        if list(map(_form, leaves)) != self._forms:
            return False
        if torch.is_grad_enabled() and any(leaf.requires_grad for leaf in leaves):
            return False
        for column, leaf in zip(self._columns, leaves, strict=True):
            column.select(self._time, step).copy_(leaf)
        return True
