"""Resets and steps that apply to some envs of a batch, and leave the others as they were."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, is_non_tensor
from tensordict.utils import NestedKey
from torch import Tensor

from torchrl.data._layout import entries, put


def _rows_for(mask: Tensor, value: Tensor) -> Tensor:
    """`mask`, shaped to broadcast with `value`. A value that several agents share follows any of them."""
    while value.shape[: mask.ndim] != mask.shape:
        mask = mask.any(-1)
    return mask.reshape(*mask.shape, *[1] * (value.ndim - mask.ndim))


def keep_others(fresh: TensorDictBase, old: TensorDictBase | None, mask: Tensor | None) -> None:
    """Puts the values of `old` into `fresh` wherever `mask` is False. None stands for all False."""
    if old is None:
        return
    if isinstance(fresh, LazyStackedTensorDict):  # its members may differ in keys and shapes
        dim = fresh.stack_dim
        splits_mask = mask is not None and mask.shape[: dim + 1] == fresh.batch_size[: dim + 1]
        for rank, (part, kept) in enumerate(zip(fresh.unbind(dim), old.unbind(dim), strict=True)):
            keep_others(part, kept, mask.select(dim, rank) if splits_mask else mask)  # type: ignore[union-attr]
        return
    for name, value in list(entries(fresh).items()):
        previous = old.get(name, None)
        if previous is None:
            continue
        if mask is None:
            fresh.set(name, previous)
        elif isinstance(value, Tensor):
            put(fresh, name, value.where(_rows_for(mask, value), previous))
        elif is_non_tensor(value):
            rows = _rows_for(mask, value).expand(value.shape).flatten().tolist()
            new, kept = (part.reshape(-1).unbind(0) for part in (value, previous))
            chosen = [n if is_new else k for is_new, n, k in zip(rows, new, kept, strict=True)]
            fresh.set(name, torch.stack(chosen).reshape(value.shape))
        else:
            keep_others(value, previous, mask)


def keep_skipped(after: TensorDictBase, before: TensorDictBase, mask: Tensor, reward_keys: Iterable[NestedKey]) -> None:
    """Gives the envs for which `mask` is False their old state, and no reward."""
    keep_others(after, before, mask)
    for key in reward_keys:
        reward = after.get(key)
        after.set(key, reward.where(_rows_for(mask, reward), 0))
