"""How the items of a tensor storage map to a flat list of tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection, is_tensorclass
from torch import Tensor
from torch.utils import _pytree as pytree

from torchrl.data._layout import Layout, as_key, as_path


class Schema:
    """Fixed by the first batch: the structure of an item, and the name of each of its tensors."""

    names: list[Any]

    @staticmethod
    def of(batch: Any, ndim: int) -> Schema:
        return _TensorDictSchema(batch, ndim) if is_tensor_collection(batch) else _PytreeSchema(batch)

    def flatten(self, data: Any) -> list[Tensor]:
        raise NotImplementedError

    def build(self, leaves: list[Tensor], shape: torch.Size, device: torch.device) -> Any:
        raise NotImplementedError


class _TensorDictSchema(Schema):
    def __init__(self, batch: Any, ndim: int) -> None:
        self._tensorclass = type(batch) if is_tensorclass(batch) else None
        plain = _plain(batch)
        layout = Layout.of(plain)
        if layout is None:
            raise ValueError("Cannot store a TensorDict that holds no tensor.")
        self._layout = layout
        self._item_shape = batch.batch_size[ndim:]
        self._item_names = plain.names[ndim:] if any(plain.names[ndim:]) else None
        self.names = [as_key(path) for path in layout.paths]

    def flatten(self, data: Any) -> list[Tensor]:
        leaves = self._layout.flatten(data)
        if leaves is not None:
            return leaves
        if not is_tensor_collection(data):
            raise TypeError(f"This storage holds TensorDicts, got {type(data).__name__}.")
        data = _plain(data)
        keys = {as_key(key) for key in data.keys(True, True)}
        if keys != set(self.names):
            missing, extra = [name for name in self.names if name not in keys], list(keys - set(self.names))
            raise KeyError(
                f"Every write needs the keys of the first one. Missing: {missing}. Not in the storage: {extra}. "
                "Use `select` or `exclude` to make them match."
            )
        return [data.get(name) for name in self.names]

    def build(self, leaves: list[Tensor], shape: torch.Size, device: torch.device) -> Any:
        names = self._item_names and [None] * len(shape) + self._item_names
        tensordict = self._layout.build(leaves, shape + self._item_shape if self._item_shape else shape, device, names)
        return tensordict if self._tensorclass is None else self._tensorclass.from_tensordict(tensordict)


def _plain(data: TensorDictBase, path: tuple[str, ...] = ()) -> TensorDict:
    """Any tensor collection as nested plain TensorDicts, without the empty ones."""
    values = {}
    for name, value in (data._tensordict if is_tensorclass(data) else data).items():
        if not isinstance(value, Tensor):
            if getattr(value, "_is_non_tensor", False):
                raise TypeError(
                    f"A tensor storage holds tensors only, but {as_key((*path, name))!r} is not one. "
                    "Exclude it, or use a ListStorage."
                )
            value = _plain(value, as_path((*path, name)))
        if isinstance(value, Tensor) or not value.is_empty():
            values[name] = value
    return TensorDict(values, data.batch_size, names=data.names if any(data.names) else None)


class _PytreeSchema(Schema):
    def __init__(self, batch: Any) -> None:
        with_paths, self._tree = pytree.tree_flatten_with_path(batch)
        if not with_paths:
            raise ValueError("Cannot store an item that holds no tensor.")
        self.names = [f"data{pytree.keystr(path)}" for path, _ in with_paths]

    def __reduce__(self) -> tuple[Any, ...]:
        # Copying torch's tree objects warns, so an item with the same structure stands in for them.
        return type(self), (pytree.tree_unflatten([0] * len(self.names), self._tree),)

    def flatten(self, data: Any) -> list[Tensor]:
        by_name = {f"data{pytree.keystr(path)}": leaf for path, leaf in pytree.tree_flatten_with_path(data)[0]}
        if by_name.keys() != set(self.names):
            raise KeyError(f"Every write needs the structure of the first one, {self.names}, got {list(by_name)}.")
        return [as_tensor(by_name[name], name) for name in self.names]

    def build(self, leaves: list[Tensor], shape: torch.Size, device: torch.device) -> Any:
        return pytree.tree_unflatten(leaves, self._tree)


def as_tensor(leaf: Any, name: str = "an item") -> Tensor:
    """A tensor, an array or a number as a tensor."""
    try:
        return torch.as_tensor(leaf.copy() if isinstance(leaf, np.ndarray) else leaf)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"A tensor storage holds tensors only, but {name} is a {type(leaf).__name__}. Use a ListStorage."
        ) from None
