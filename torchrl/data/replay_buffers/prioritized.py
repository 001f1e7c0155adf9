"""Buffers that come with a prioritized sampler."""

from __future__ import annotations

import sys
from typing import Any

import torch

from torchrl.data.replay_buffers.buffers import ReplayBuffer, make_part
from torchrl.data.replay_buffers.samplers import PrioritizedSampler
from torchrl.data.replay_buffers.storages import ListStorage, Storage
from torchrl.data.replay_buffers.tensordict_buffer import TensorDictReplayBuffer


def _with_priorities(storage: Any, **settings: Any) -> dict[str, Any]:
    storage = make_part(storage, Storage, lambda: ListStorage(1000))
    if storage.max_size == sys.maxsize:
        raise ValueError("A prioritized buffer needs a storage with a max_size.")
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
