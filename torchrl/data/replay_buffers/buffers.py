"""The replay buffer, which joins a storage, a sampler and a writer."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from tensordict import is_tensor_collection
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torchrl._checks import refuse, whole_number
from torchrl.data.replay_buffers.samplers import PrioritizedSampler, RandomSampler, Sampler, flat_positions
from torchrl.data.replay_buffers.storages import ListStorage, Storage
from torchrl.data.replay_buffers.storages.base import never_compiled, stack_items
from torchrl.data.replay_buffers.writers import RoundRobinWriter, Writer


def make_part(part: Any, kind: type, default: Callable[[], Any]) -> Any:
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
        self._storage = make_part(storage, Storage, lambda: ListStorage(1000))
        self._sampler = make_part(sampler, Sampler, RandomSampler)
        self._writer = make_part(writer, Writer, RoundRobinWriter)
        self._writer.register_storage(self._storage)
        if generator is not None:
            self._sampler._rng = generator
        if isinstance(self._sampler, PrioritizedSampler) and self._sampler.max_capacity < self._storage.max_size:
            raise ValueError(
                f"The sampler's max_capacity ({self._sampler.max_capacity}) is below the storage's max_size "
                f"({self._storage.max_size})."
            )
        if isinstance(self._sampler, PrioritizedSampler):
            self._sampler._cover(self._storage)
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
        if not self._transforms:
            return data
        if is_tensor_collection(data):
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

        return pytree.tree_map(swap, data, is_leaf=is_tensor_collection)

    @never_compiled
    def add(self, data: Any) -> int:
        """Writes one item, and returns its index."""
        data = self._transformed(data, writing=True)
        with self._lock:
            priority = self._priority_of(data, 0)
            row = self._writer.add(data)
            if self._storage.ndim == 1:
                self._sampler.add(row)
                positions: Any = row
            else:
                self._sampler.extend(positions := self._positions_in(torch.tensor([row])))
            if priority is not None:
                self._sampler.update_priority(positions, priority)
        return row

    @never_compiled
    def extend(self, data: Any) -> Tensor:
        """Writes a batch or a list of items, and returns their indices: `[N]`, or `[N, ndim]`."""
        if self._transforms:
            is_list = isinstance(data, list)
            data = [self._transformed(item, True) for item in data] if is_list else self._transformed(data, True)
        if self.dim_extend or self._storage.ndim > 1:
            data = self._swap_extend_dim(stack_items(data) if isinstance(data, list) else data)
        with self._lock:
            priority = self._priority_of(data, 1)
            positions = rows = self._writer.extend(data)
            if self._storage.ndim > 1:
                positions = self._positions_in(rows)
            self._sampler.extend(positions)
            if priority is not None:
                self._sampler.update_priority(positions, priority)
            return rows if self._storage.ndim == 1 else torch.stack(self._storage._unravel(positions), -1)

    def _priority_of(self, data: Any, ndim: int) -> Tensor | None:
        """Priorities that come with a write (of one row, or with `ndim` 1 of a batch), checked before it happens."""
        return None

    def _positions_in(self, rows: Tensor) -> Tensor:
        """The flat positions of the items in newly written rows of a storage with several dimensions."""
        if isinstance(self._sampler, PrioritizedSampler):
            self._sampler._reserve(self._storage.max_size)
        width = math.prod(self._storage.shape[1:])
        return (rows[:, None] * width + torch.arange(width)).flatten()

    @never_compiled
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
        finished = False
        while not finished:
            with self._lock:
                batch, finished = self.sample(), self._sampler.ran_out
            yield batch

    def next(self) -> Any:
        """The same as `sample()`."""
        return self.sample()

    def _storage_index(self, index: Any) -> Any:
        """An index of the buffer, whose dimensions are those of the batches written, as one of the storage."""
        if self.dim_extend == 0 or self._storage.ndim == 1:
            return index
        positions = self._swap_extend_dim(self._storage._positions(...))[index]
        return self._storage._unravel(positions)

    def _read(self, index: Any) -> Any:
        data = self._storage.get(index)
        is_batch = isinstance(index, slice | list | range) or index is ... or getattr(index, "ndim", 0) > 0
        return self._collate_fn(data) if is_batch else data

    @never_compiled
    def __getitem__(self, index: Any) -> Any:
        """A copy of the items at `index`, transformed like a sample. A key gives that entry of all items."""
        if is_key(index):
            return self[:][index]
        with self._lock:
            data = self._read(self._storage_index(index))
        if self._storage.ndim == 1 and self.dim_extend and self._storage._positions(index).ndim:
            data = self._swap_extend_dim(data)
        return self._transformed(data, writing=False)

    @never_compiled
    def __setitem__(self, index: Any, data: Any) -> None:
        """Replaces stored items. They count as new, so a prioritized sampler gives them new priorities."""
        if is_key(index):
            raise TypeError(f"Cannot write the key {index!r} alone. Read the items, change them, and write them back.")
        data = self._transformed(data, writing=True)
        with self._lock:
            positions = self._storage._positions(self._storage_index(index))
            if self._storage.ndim == 1 and self.dim_extend and positions.ndim:
                data = self._swap_extend_dim(data)
            priority = self._priority_of(data, positions.ndim - self._storage.ndim + 1)
            is_one = self._storage.ndim == 1 and not positions.ndim
            self._storage.set(int(positions) if is_one else self._storage._unravel(positions), data)
            if isinstance(self._sampler, PrioritizedSampler):
                self._sampler.extend(positions.flatten())
                if priority is not None:
                    self._sampler.update_priority(positions.flatten(), priority)

    @never_compiled
    def update_priority(self, index: Any, priority: Any) -> None:
        """Sets the priorities of the items at `index`, as `extend` and `sample` give it.

        A sampler that has no priorities ignores them, so that one training loop serves any buffer.
        """
        if not hasattr(self._sampler, "update_priority"):
            return
        with self._lock:
            self._sampler.update_priority(flat_positions(self._storage, index), priority)

    def empty(self, empty_write_count: bool = True) -> None:
        """Forgets all items."""
        with self._lock:
            self._storage._empty()
            self._sampler._empty()
            self._writer._empty(empty_write_count)

    def _small_parts(self) -> dict[str, Any]:
        transforms = {f"transform{i}": t for i, (t, _) in enumerate(self._transforms) if isinstance(t, nn.Module)}
        return {"sampler": self._sampler, **transforms}

    def state_dict(self) -> dict[str, Any]:
        """A copy of the items, the priorities, the write position and the generator's state."""
        with self._lock:
            generator = self._sampler._rng
            return {
                "storage": self._storage.state_dict(),
                "writer": self._writer.state_dict(),
                "generator": None if generator is None else generator.get_state(),
                **{name: copy.deepcopy(part.state_dict()) for name, part in self._small_parts().items()},
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` gave. A state that does not fit changes nothing."""
        with self._lock:
            parts = self._small_parts()
            before = {name: copy.deepcopy(part.state_dict()) for name, part in parts.items()}
            _require_keys("buffer", state, {"storage", "writer", "generator", *parts})
            _require_keys(type(self._writer).__name__, state["writer"], self._writer.state_dict())
            _require_keys(type(self._sampler).__name__, state["sampler"], before["sampler"])
            try:
                for name, part in parts.items():
                    part.load_state_dict(state[name])
                self._storage.load_state_dict(state["storage"])
            except Exception:
                for name, part in parts.items():
                    part.load_state_dict(before[name])
                raise
            self._writer.load_state_dict(state["writer"])
            if state["generator"] is not None:
                self._sampler._rng = self._sampler._rng or torch.Generator()
                self._sampler._rng.set_state(state["generator"])


def is_key(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, tuple) and len(index) > 0 and isinstance(index[0], str))


def _require_keys(owner: str, state: Iterable[str], expected: Iterable[str]) -> None:
    if set(state) != set(expected):
        raise ValueError(
            f"This {owner} loads a state with the keys {sorted(expected)}, got {sorted(state)}. "
            "Build the buffer from the same parts as the one that was saved."
        )
