"""Writes a collector's batches to a replay buffer, and can later mark the last of them as the end of its episodes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.utils import NestedKey

from torchrl.data._layout import as_key, sibling
from torchrl.data.replay_buffers import ReplayBuffer


class BufferFeed:
    """Remembers where the last batch went."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        self._last: tuple[torch.Tensor, torch.Size, int] | None = None

    def write(self, batch: TensorDictBase) -> None:
        self._last = self.buffer.extend(batch), batch.batch_size, self.buffer.write_count

    def truncate(self, envs: int, steps: int, done_keys: Iterable[NestedKey]) -> None:
        """Marks each env's last stored step as done and, if it was not, as truncated.

        Without that, a return or a slice would run on into the next episode. Steps that have been overwritten are
        left alone, and so is a batch from which steps were dropped, since its last ones cannot be found.
        """
        if self._last is None:
            return
        (index, shape, count), self._last = self._last, None
        storage, written_since = self.buffer.storage, self.buffer.write_count - count
        if shape.numel() != envs * steps or written_since < 0 or not len(storage):
            return
        is_last = torch.zeros(envs, steps, dtype=torch.bool)
        is_last[:, -1] = True
        is_last = is_last.view(shape).transpose(0, self.buffer.dim_extend).reshape(len(index), -1)
        for position in is_last.any(1).nonzero()[:, 0].tolist():
            if written_since + len(index) - position <= storage.max_size:
                place = index[position].item() if storage.ndim == 1 else tuple(index[position].tolist())
                if is_tensor_collection(item := storage.get(place)):
                    storage.set(place, _truncated(item.clone(), is_last[position].view(item.batch_size), done_keys))


def _truncated(item: Any, is_last: torch.Tensor, done_keys: Iterable[NestedKey]) -> Any:
    for key in done_keys:
        done, truncated = (item.get(as_key(("next", sibling(key, name))), None) for name in ("done", "truncated"))
        if done is not None:
            if truncated is not None:
                truncated[is_last] |= ~done[is_last]
            done[is_last] = True
    return item
