"""Transforms along time: stacks of past frames, and random crops of stored trajectories."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from torchrl._checks import one_of, refuse, whole_number
from torchrl.data._layout import as_key, as_path, require
from torchrl.data.tensor_specs import Bounded, Composite, TensorSpec, Unbounded
from torchrl.transforms.base import Keys, Transform, _apply_to_composite, reset_mask


class CatFrames(Transform):
    """Joins the last `N` frames along `dim`, oldest first. By default it reads "pixels".

    Before an episode's start it repeats the first frame (`padding="same"`) or uses `padding_value` ("constant").
    On stored data, whose last batch dimension is time, it gives the same stacks, and restarts after each `done_key`.
    """

    def __init__(
        self,
        N: int,
        dim: int,
        in_keys: Keys = None,
        out_keys: Keys = None,
        padding: str = "same",
        padding_value: float = 0,
        as_inverse: bool = False,
        reset_key: NestedKey | None = None,
        done_key: NestedKey | None = None,
    ) -> None:
        super().__init__(["pixels"] if in_keys is None else in_keys, out_keys)
        refuse(self, as_inverse=as_inverse)
        if dim >= 0:
            raise ValueError(f"dim must be negative, so that it suits any batch shape, got {dim}.")
        self.N, self.dim = whole_number("N", N), dim
        self.padding, self.padding_value = one_of("padding", padding, ["same", "constant", "zeros"]), padding_value
        self.reset_key, self.done_key = reset_key or "_reset", done_key or "done"
        self._stacks: dict[NestedKey, Tensor] = {}

    def _padding_for(self, frame: Tensor) -> Tensor:
        return frame if self.padding == "same" else torch.full_like(frame, self.padding_value)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        for read, written in self._pairs():
            frame = require(tensordict_reset, read, self)
            stack = torch.cat([self._padding_for(frame)] * (self.N - 1) + [frame], self.dim)
            mask = reset_mask(tensordict, stack, self.reset_key)
            self._stacks[read] = stack if mask is None else stack.where(mask, self._stacks.get(read, stack))
            tensordict_reset.set(written, self._stacks[read].clone())
        return tensordict_reset

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        for read, written in self._pairs():
            if read not in self._stacks:
                raise RuntimeError("CatFrames has no frames yet: reset the env before stepping it.")
            frame = require(next_tensordict, read, self)
            size = frame.shape[self.dim]
            self._stacks[read] = torch.cat(
                [self._stacks[read].narrow(self.dim, size, (self.N - 1) * size), frame], self.dim
            )
            next_tensordict.set(written, self._stacks[read].clone())
        return next_tensordict

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if tensordict.ndim == 0:
            raise ValueError("CatFrames needs stored data with a time dimension.")
        done = require(tensordict, as_key(("next", self.done_key)), self).reshape(tensordict.batch_size)
        steps = torch.arange(done.shape[-1], device=done.device)
        starts = (steps * done.roll(1, -1)).cummax(-1).values  # where each step's episode began
        frames = {key: require(tensordict, key, self) for key in self.in_keys}
        for read, written in self._pairs():
            is_next = as_path(read)[0] == "next"
            past = frames.get(as_key(as_path(read)[1:])) if is_next else frames[read]
            past = require(tensordict, as_path(read)[1:], self) if past is None else past
            parts = [self._earlier(past, steps - lag + is_next, starts) for lag in range(self.N - 1, 0, -1)]
            tensordict.set(written, torch.cat([*parts, frames[read]], self.dim))
        return tensordict

    def _earlier(self, frames: Tensor, steps: Tensor, starts: Tensor) -> Tensor:
        trailing = (..., *[None] * (frames.ndim - starts.ndim))
        taken = frames.take_along_dim(steps.maximum(starts)[trailing], starts.ndim - 1)
        return taken.where((steps >= starts)[trailing], self._padding_for(taken))

    @_apply_to_composite
    def transform_observation_spec(self, observation_spec: Composite) -> TensorSpec:
        spec: TensorSpec = observation_spec
        like = torch.cat([spec.zero()] * self.N, self.dim)
        if not isinstance(spec, Bounded):
            return Unbounded(like.shape, spec.device, spec.dtype)
        low, high = spec.low.minimum(self._padding_for(spec.low)), spec.high.maximum(self._padding_for(spec.high))
        return Bounded(
            torch.cat([low] * self.N, self.dim),
            torch.cat([high] * self.N, self.dim),
            like.shape,
            spec.device,
            spec.dtype,
        )


class RandomCropTensorDict(Transform):
    """Takes `sub_seq_len` consecutive steps from each stored trajectory, along the batch dimension `sample_dim`.

    `mask_key` names a bool entry that is True on each trajectory's real steps, which come before its padding.
    """

    def __init__(self, sub_seq_len: int, sample_dim: int = -1, mask_key: NestedKey | None = None) -> None:
        super().__init__()
        self.sub_seq_len, self.sample_dim, self.mask_key = (
            whole_number("sub_seq_len", sub_seq_len),
            sample_dim,
            mask_key,
        )

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if tensordict.ndim == 0:
            raise ValueError("RandomCropTensorDict needs data with a time dimension.")
        dim = self.sample_dim % tensordict.ndim
        real = torch.ones(tensordict.batch_size, dtype=torch.bool)
        if self.mask_key is not None:
            real = require(tensordict, self.mask_key, self).reshape(tensordict.batch_size).cpu()
        spare = real.sum(dim, keepdim=True) - self.sub_seq_len
        if (spare < 0).any():
            raise ValueError(
                f"A trajectory has {int(spare.min()) + self.sub_seq_len} steps, fewer than {self.sub_seq_len}."
            )
        start = (torch.rand(spare.shape, dtype=torch.float64) * (spare + 1)).long()
        index = start + torch.arange(self.sub_seq_len).view(-1, *[1] * (tensordict.ndim - dim - 1))
        return tensordict.gather(dim, index.to(tensordict.device or "cpu"))
