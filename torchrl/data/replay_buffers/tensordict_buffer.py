"""The buffer whose samples carry their own index and weight."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import NestedKey
from torch import Tensor

from torchrl.data._layout import entries, put, require
from torchrl.data.replay_buffers.buffers import ReplayBuffer, is_key
from torchrl.data.replay_buffers.samplers import PrioritizedSampler
from torchrl.data.replay_buffers.storages.base import stack_items


class TensorDictReplayBuffer(ReplayBuffer):
    """A buffer of TensorDicts. Samples carry `index`, and `priority_weight` if the sampler gives one.

    A prioritized sampler reads priorities from `priority_key`, in writes and in `update_tensordict_priority`.
    """

    def __init__(self, *, priority_key: NestedKey = "td_error", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.priority_key = priority_key

    def add(self, data: TensorDictBase) -> int:
        if isinstance(data, list):
            raise TypeError("`add` writes one TensorDict. Give a list of them to `extend`.")
        return super().add(_without_sample_keys(data))

    def extend(self, data: TensorDictBase | list[TensorDictBase]) -> Tensor:
        return super().extend(_without_sample_keys(data))

    def __setitem__(self, index: Any, data: TensorDictBase) -> None:
        super().__setitem__(index, data if is_key(index) else _without_sample_keys(data))

    def _read(self, index: Any) -> Any:
        data = super()._read(index)
        if isinstance(data, TensorDictBase):
            data = data.copy()  # a list storage gives its own item
            _annotate(data, {"index": self._storage._unravel(self._storage._positions(index))})
        return data

    def _priority_of(self, data: Any, ndim: int) -> Tensor | None:
        if not isinstance(self._sampler, PrioritizedSampler):
            return None
        if isinstance(data, list):
            given = [item.get(self.priority_key, None) is not None for item in data]
            if not any(given):
                return None
            if not all(given):
                raise KeyError(f"Some of the items have {self.priority_key!r} and some do not. Write them apart.")
            data = stack_items([item.select(self.priority_key) for item in data])
        priority, leading = _entry(data, self.priority_key), ndim + self._storage.ndim - 1
        if priority is None or not priority.numel() or data.ndim < leading:
            return None
        count = math.prod(data.batch_size[:leading])
        self._sampler._check(priority := priority.reshape(count, -1), count)
        return priority

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        data, info = self._draw(batch_size)
        if isinstance(data, TensorDictBase):
            _annotate(data, info)
        data = self._transformed(data, writing=False)
        return (data, info) if return_info else data

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Sets the priorities of a sample from its `priority_key`, which off-policy losses write."""
        if not hasattr(self._sampler, "update_priority"):
            return
        index, priority = _entry(data, "index"), _entry(data, self.priority_key)
        if index is None or priority is None:
            require(data, "index" if index is None else self.priority_key, "update_tensordict_priority")
        ndim = len(data.batch_size)
        if ndim == 0:
            index, priority = index[None], priority[None]
        elif ndim > 1:
            index = index.flatten(1, ndim - 1)
            if (index == index[:, :1]).all():
                index = index[:, 0]
            else:  # a sample that was reshaped
                index, priority = index.flatten(0, 1), priority.flatten(0, ndim - 1)
        self.update_priority(index, priority)


def _entry(data: Any, key: NestedKey) -> Any:
    return entries(data).get(key) if type(key) is str and type(data) is TensorDict else data.get(key, None)


def _annotate(data: TensorDictBase, info: dict[str, Any]) -> None:
    """Adds a sampler's values for each item to the batch."""
    shape = data.batch_size
    for key, value in info.items():
        if type(value) is Tensor and value.shape == shape:
            put(data, key, value)
            continue
        has_coordinates = isinstance(value, tuple)
        value = torch.stack(value, -1) if has_coordinates else torch.as_tensor(value)
        # An item with batch dimensions of its own, such as a trajectory, repeats its value along them.
        own = min(value.ndim - has_coordinates, len(shape))
        rest = value.shape[own:]
        value = value.reshape((*value.shape[:own], *[1] * (len(shape) - own), *rest))
        data.set(key, value.expand(shape + rest).clone())


def _without_sample_keys(data: Any) -> Any:
    """What sampling added describes an old place and an old weight, so it is not stored."""
    if type(data) is not TensorDict:
        if type(data) is list:
            return list(map(_without_sample_keys, data))
        if not is_tensor_collection(data):
            raise TypeError(f"A TensorDict buffer holds TensorDicts, got {type(data).__name__}. Use a ReplayBuffer.")
        if not isinstance(data, TensorDictBase):
            raise TypeError(f"The tensorclass {type(data).__name__} cannot carry an index. Use a ReplayBuffer.")
    keys = entries(data)
    return data.exclude("index", "priority_weight") if "index" in keys or "priority_weight" in keys else data
