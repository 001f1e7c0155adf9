"""The four replay buffer classes."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.utils import NestedKey
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torchrl._checks import refuse, whole_number
from torchrl.data._layout import entries, require
from torchrl.data.replay_buffers.samplers import PrioritizedSampler, RandomSampler, Sampler
from torchrl.data.replay_buffers.storages import ListStorage, Storage
from torchrl.data.replay_buffers.storages.base import stack_items
from torchrl.data.replay_buffers.writers import RoundRobinWriter, Writer


def _made(part: Any, kind: type, default: Callable[[], Any]) -> Any:
    part = default() if part is None else part() if callable(part) else part
    if not isinstance(part, kind):
        raise TypeError(f"Expected a {kind.__name__}, or a function that makes one, got {type(part).__name__}.")
    return part


class ReplayBuffer:
    """Stores items and samples batches of them. One buffer may be used from several threads.

    Args:
        storage, sampler, writer: by default `ListStorage(1000)`, `RandomSampler()` and `RoundRobinWriter()`.
        collate_fn: turns what the storage returns into a batch.
        transform: any callable, applied to each sample. If it has an `inv` method, that is applied to writes.
        batch_size: the size of a sample, unless `sample` is given one.
        dim_extend: the dimension of a batch that `extend` advances along; by default the storage's last.
        generator: the sampler's source of randomness; by default torch's own.
        pin_memory, prefetch, compilable: accepted for compatibility; they have no effect.
    """

    def __init__(
        self,
        *,
        storage: Storage | Callable[[], Storage] | None = None,
        sampler: Sampler | Callable[[], Sampler] | None = None,
        writer: Writer | Callable[[], Writer] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        batch_size: int | None = None,
        dim_extend: int | None = None,
        generator: torch.Generator | None = None,
        shared: bool = False,
        compilable: bool | None = None,
    ) -> None:
        refuse(self, shared=shared)
        self._storage = _made(storage, Storage, lambda: ListStorage(1000))
        self._sampler = _made(sampler, Sampler, RandomSampler)
        self._writer = _made(writer, Writer, RoundRobinWriter)
        self._writer.register_storage(self._storage)
        self._sampler._rng = generator
        if isinstance(self._sampler, PrioritizedSampler) and self._sampler.max_capacity < self._storage.max_size:
            raise ValueError(
                f"The sampler's max_capacity ({self._sampler.max_capacity}) is below the storage's max_size "
                f"({self._storage.max_size})."
            )
        self._collate_fn = collate_fn or self._storage._collate
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self.dim_extend = self._storage.ndim - 1 if dim_extend is None else whole_number("dim_extend", dim_extend, 0)
        self._transforms: list[tuple[Callable[[Any], Any], bool]] = []
        self._lock = threading.RLock()
        if transform is not None:
            self.append_transform(transform)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def storage(self) -> Storage:
        return self._storage

    @property
    def sampler(self) -> Sampler:
        return self._sampler

    @property
    def writer(self) -> Writer:
        return self._writer

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    @property
    def write_count(self) -> int:
        """How many items have been written, overwritten ones included."""
        return self._writer._write_count

    def __len__(self) -> int:
        return len(self._storage)

    def __repr__(self) -> str:
        parts = ", ".join(type(part).__name__ for part in (self._storage, self._sampler, self._writer))
        return f"{type(self).__name__}({parts}, {len(self)} of {self._storage.max_size} items)"

    def append_transform(self, transform: Callable[[Any], Any], *, invert: bool = False) -> Self:
        """Adds a transform for samples. With `invert` it is applied to writes instead, and its `inv` to samples."""
        return self.insert_transform(len(self._transforms), transform, invert=invert)

    def insert_transform(self, index: int, transform: Callable[[Any], Any], *, invert: bool = False) -> Self:
        if not callable(transform):
            raise TypeError(f"A transform must be callable, got {type(transform).__name__}.")
        self._transforms.insert(index, (transform, invert))
        return self

    def _transformed(self, data: Any, writing: bool) -> Any:
        if self._transforms and is_tensor_collection(data):
            data = data.copy()  # transforms work in place, and this may be the caller's or the storage's own
        for transform, invert in reversed(self._transforms) if writing else self._transforms:
            function = transform if writing == invert else getattr(transform, "inv", None)
            data = data if function is None else function(data)
        return data

    def _swap_extend_dim(self, data: Any) -> Any:
        if self.dim_extend == 0:
            return data

        def swap(leaf: Any) -> Any:
            if leaf.ndim <= self.dim_extend:
                raise ValueError(f"A batch needs more than {self.dim_extend} dimension(s), got {list(leaf.shape)}.")
            return leaf.transpose(0, self.dim_extend)

        return pytree.tree_map(
            swap, stack_items(data) if isinstance(data, list) else data, is_leaf=is_tensor_collection
        )

    def add(self, data: Any) -> int:
        """Writes one item, and returns its index."""
        data = self._transformed(data, writing=True)
        with self._lock:
            priority = self._priority_of(data, 0)
            row = self._writer.add(data)
            self._register(torch.tensor([row]), priority)
        return row

    def extend(self, data: Any) -> Tensor:
        """Writes a batch or a list of items, and returns their indices: `[N]`, or `[N, ndim]`."""
        if self._transforms:
            is_list = isinstance(data, list)
            data = [self._transformed(item, True) for item in data] if is_list else self._transformed(data, True)
        data = self._swap_extend_dim(data)
        with self._lock:
            priority = self._priority_of(data, 1)
            positions = self._register(self._writer.extend(data), priority)
            return positions if self._storage.ndim == 1 else torch.stack(self._storage._unravel(positions), -1)

    def _priority_of(self, data: Any, ndim: int) -> Tensor | None:
        """Priorities that come with a write (of one row, or with `ndim` 1 of a batch), checked before it happens."""
        return None

    def _register(self, rows: Tensor, priority: Tensor | None) -> Tensor:
        positions = rows
        if self._storage.ndim > 1:
            width = math.prod(self._storage.shape[1:])
            positions = (rows[:, None] * width + torch.arange(width)).flatten()
            if isinstance(self._sampler, PrioritizedSampler):
                self._sampler._reserve(self._storage.max_size)
        self._sampler.extend(positions)
        if priority is not None:
            self._sampler.update_priority(positions, priority)
        return positions

    def _draw(self, batch_size: int | None) -> tuple[Any, dict[str, Any]]:
        batch_size = self._batch_size if batch_size is None else batch_size
        if batch_size is None:
            raise RuntimeError("No batch size: pass batch_size to the buffer, or to `sample`.")
        if type(batch_size) is not int or batch_size < 1:
            batch_size = whole_number("batch_size", batch_size)
        with self._lock:
            if not len(self._storage):
                raise RuntimeError("Cannot sample from an empty buffer: `add` or `extend` first.")
            index, info = self._sampler.sample(self._storage, batch_size)
            items = self._storage.get(index)
        return self._collate_fn(items), {**info, "index": index}

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """A batch. With `return_info`, also a dict with its `index` and whatever the sampler adds."""
        data, info = self._draw(batch_size)
        data = self._transformed(data, writing=False)
        return (data, info) if return_info else data

    def __iter__(self) -> Iterator[Any]:
        """Samples until the sampler has finished a pass, which only one without replacement does."""
        self._sampler.ran_out = False
        while not self._sampler.ran_out:
            yield self.sample()

    def _storage_index(self, index: Any) -> Any:
        """An index of the buffer, whose dimensions are those of the batches written, as one of the storage."""
        if self.dim_extend == 0 or self._storage.ndim == 1:
            return index
        positions = self._swap_extend_dim(self._storage._positions(...))[index]
        return self._storage._unravel(positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str) or (isinstance(index, tuple) and index and isinstance(index[0], str)):
            return self[:][index]
        with self._lock:
            data = self._storage.get(self._storage_index(index))
        if isinstance(index, slice | list) or getattr(index, "ndim", 0) > 0:
            data = self._collate_fn(data)
            data = self._swap_extend_dim(data) if self._storage.ndim == 1 else data
        return self._transformed(data, writing=False)

    def __setitem__(self, index: Any, data: Any) -> None:
        data = self._transformed(data, writing=True)
        with self._lock:
            index = self._storage_index(index)
            if self._storage._positions(index).ge(len(self)).any():
                raise IndexError(f"index {index} is out of range for a buffer that holds {len(self)} items")
            self._storage.set(index, data)

    def update_priority(self, index: Any, priority: Any) -> None:
        """Sets the priorities of the items at `index`, as `extend` and `sample` give it.

        A sampler that has no priorities ignores them, so that one training loop serves any buffer.
        """
        if not hasattr(self._sampler, "update_priority"):
            return
        with self._lock:
            if self._storage.ndim > 1:
                index = index if isinstance(index, tuple) else torch.as_tensor(index).unbind(-1)
                if any((torch.as_tensor(part) < 0).any() for part in index):
                    raise IndexError("Cannot set the priority at a negative index.")
                index = self._storage._positions(index)
            self._sampler.update_priority(index, priority)

    def empty(self, empty_write_count: bool = True) -> None:
        """Forgets all items."""
        with self._lock:
            self._storage._empty()
            self._sampler._empty()
            self._writer._empty(empty_write_count)

    def _stateful_parts(self) -> dict[str, Any]:
        transforms = {f"transform{i}": t for i, (t, _) in enumerate(self._transforms) if isinstance(t, nn.Module)}
        return {"storage": self._storage, "sampler": self._sampler, "writer": self._writer, **transforms}

    def state_dict(self) -> dict[str, Any]:
        """A copy of the items, the priorities, the write position and the generator's state."""
        with self._lock:
            state = {name: part.state_dict() for name, part in self._stateful_parts().items()}
            return {**state, "generator": self._sampler._rng and self._sampler._rng.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._lock:
            for name, part in self._stateful_parts().items():
                part.load_state_dict(state[name])
                if name == "storage" and isinstance(self._sampler, PrioritizedSampler):
                    self._sampler._reserve(self._storage.max_size)
            if state["generator"] is not None:
                self._sampler._rng = self._sampler._rng or torch.Generator()
                self._sampler._rng.set_state(state["generator"])


class TensorDictReplayBuffer(ReplayBuffer):
    """A buffer of TensorDicts. Samples carry `index`, and `priority_weight` if the sampler gives one.

    A prioritized sampler reads priorities from `priority_key`, in writes and in `update_tensordict_priority`.
    """

    def __init__(self, *, priority_key: NestedKey = "td_error", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.priority_key = priority_key

    def add(self, data: TensorDictBase) -> int:
        return super().add(_without_sample_keys(data))

    def extend(self, data: TensorDictBase | list[TensorDictBase]) -> Tensor:
        return super().extend(
            list(map(_without_sample_keys, data)) if type(data) is list else _without_sample_keys(data)
        )

    def __setitem__(self, index: Any, data: TensorDictBase) -> None:
        super().__setitem__(index, _without_sample_keys(data))

    def _priority_of(self, data: Any, ndim: int) -> Tensor | None:
        if not isinstance(self._sampler, PrioritizedSampler):
            return None
        if isinstance(data, list):
            data = stack_items([item.select(self.priority_key, strict=False) for item in data])
        priority = data.get(self.priority_key, None) if len(data.batch_size[:ndim]) == ndim else None
        if priority is None or not priority.numel():
            return None
        count = math.prod(data.batch_size[: ndim + self._storage.ndim - 1])
        self._sampler.checked_priority(priority.reshape(count, -1), count)
        return priority.reshape(count, -1)

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        data, info = self._draw(batch_size)
        if isinstance(data, TensorDictBase):
            for key, value in info.items():
                value = torch.stack(value, -1) if isinstance(value, tuple) else value
                if data.ndim > 1:  # an item with batch dimensions of its own, such as a trajectory
                    value = value.view(-1, *[1] * (data.ndim - 1), *value.shape[1:]).expand(
                        *data.shape, *value.shape[1:]
                    )
                data.set(key, value)
        data = self._transformed(data, writing=False)
        return (data, info) if return_info else data

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Sets the priorities of a sample from its `priority_key`, which off-policy losses write."""
        if not hasattr(self._sampler, "update_priority"):
            return
        index, priority = (require(data, key, "update_tensordict_priority") for key in ("index", self.priority_key))
        if data.ndim > 1:
            index = index.flatten(1, data.ndim - 1)
            if (index == index[:, :1]).all():
                index = index[:, 0]
            else:  # a sample that was reshaped
                index, priority = index.flatten(0, 1), priority.flatten(0, data.ndim - 1)
        self.update_priority(index, priority)


def _without_sample_keys(data: Any) -> Any:
    """What sampling added describes an old place and an old weight, so it is not stored."""
    if not is_tensor_collection(data):
        raise TypeError(f"A TensorDict buffer holds TensorDicts, got {type(data).__name__}. Use a ReplayBuffer.")
    keys = entries(data) if isinstance(data, TensorDictBase) else ()
    return data.exclude("index", "priority_weight") if "index" in keys or "priority_weight" in keys else data


def _with_priorities(storage: Any, **settings: Any) -> dict[str, Any]:
    storage = _made(storage, Storage, lambda: ListStorage(1000))
    return {"storage": storage, "sampler": PrioritizedSampler(storage.max_size, **settings)}


class PrioritizedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` with a `PrioritizedSampler`."""

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        storage: Storage | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_with_priorities(storage, alpha=alpha, beta=beta, eps=eps, dtype=dtype), **kwargs)


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer):
    """A `TensorDictReplayBuffer` with a `PrioritizedSampler`."""

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        reduction: str = "max",
        storage: Storage | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_with_priorities(storage, alpha=alpha, beta=beta, eps=eps, reduction=reduction), **kwargs)
