"""Transforms that shift and scale, by fixed or by running statistics."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from torchrl._checks import refuse, whole_number
from torchrl.data._layout import as_key, as_path, require
from torchrl.data._pipeline import Pipeline
from torchrl.data.tensor_specs import Composite, TensorSpec, Unbounded
from torchrl.ops import stepping
from torchrl.ops.lanes import Guard, Unsupported
from torchrl.transforms.base import Compose, Keys, SizedByData, Transform, reset_mask
from torchrl.transforms.elementwise import Elementwise, spec_under_monotonic


def _as_float(value: Any) -> Tensor | None:
    if value is None:
        return None
    tensor = torch.as_tensor(value).detach()
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


class ObservationNorm(Elementwise, SizedByData):
    """`x * scale + loc`, or with `standard_normal`, `(x - loc) / scale`. Leave both out to set them by `init_stats`."""

    _sized_buffers = ("loc", "scale")
    loc: Tensor
    scale: Tensor
    standard_normal: Tensor

    def __init__(
        self,
        loc: Any = None,
        scale: Any = None,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
        standard_normal: bool = False,
        eps: float | None = None,
    ) -> None:
        if in_keys is None and in_keys_inv is None:
            raise TypeError(f"{type(self).__name__} needs in_keys, for instance in_keys=['observation'].")
        if (loc is None) != (scale is None):
            raise TypeError("Give both loc and scale, or neither and then call init_stats.")
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.eps = 1e-6 if eps is None else eps
        self.register_buffer("standard_normal", torch.as_tensor(bool(standard_normal)))
        self.register_buffer("loc", _as_float(loc))
        self.register_buffer("scale", _as_float(scale))
        if scale is not None:
            self.scale = self.scale.where(self.scale.abs() >= self.eps, self.eps)

    @property
    def initialized(self) -> bool:
        return self.loc is not None

    def init_stats(
        self,
        num_iter: int,
        reduce_dim: int | Sequence[int] = 0,
        cat_dim: int | None = None,
        key: NestedKey | None = None,
        keep_dims: Sequence[int] | None = None,
    ) -> None:
        """Sets `loc` and `scale` so that `num_iter` frames of random play have mean 0 and deviation 1.

        Rollouts `[*B, T, ...]` are joined along `cat_dim` and reduced over `reduce_dim`; `keep_dims` stay with size 1.
        """
        env, reduced = self.parent, [reduce_dim] if isinstance(reduce_dim, int) else list(reduce_dim)
        if self.initialized:
            raise RuntimeError("loc and scale are already set.")
        if env is None:
            raise RuntimeError("init_stats needs the transform to be part of a TransformedEnv.")
        if key is None and len(self.in_keys) != 1:
            raise ValueError(f"Say with `key` which of {self.in_keys} to take the statistics from.")
        if not set(keep_dims or ()) <= set(reduced) or (cat_dim is not None and cat_dim not in reduced):
            raise ValueError(f"cat_dim and keep_dims must be among reduce_dim, {reduced}.")
        steps = -(-whole_number("num_iter", num_iter, 2) // env.batch_size.numel())
        rollout, key = env.rollout(steps, break_when_any_done=False), key or self.in_keys[0]
        data = require(rollout if key in rollout.keys(True) else rollout.get("next"), key, self)
        data = data if data.is_floating_point() else data.float()
        std, mean = torch.std_mean(data, reduced, keepdim=True)
        dropped = [dim for dim in reduced if dim not in (keep_dims or ())]
        mean, std = mean.squeeze(dropped), std.squeeze(dropped)
        if not (mean.isfinite().all() and std.isfinite().all()):
            raise RuntimeError(f"The statistics of {key!r} are not finite: mean {mean}, deviation {std}.")
        std = std.where(std >= self.eps, 1.0)  # a constant feature is only centred
        self.loc, self.scale = (mean, std) if self.standard_normal else (-mean / std, 1 / std)
        self._specs_changed()

    def _affine(self, value: Tensor, standardise: bool) -> Tensor:
        if not self.initialized:
            raise RuntimeError(f"{type(self).__name__} has no loc and scale yet: call init_stats, or load them.")
        loc, scale = self.loc, self.scale
        if value.is_floating_point():
            loc, scale = loc.to(value), scale.to(value)
        return (value - loc) / scale if standardise else value * scale + loc

    def _apply_transform(self, obs: Tensor) -> Tensor:
        return self._affine(obs, bool(self.standard_normal))

    def _inv_apply_transform(self, state: Tensor) -> Tensor:
        return self._affine(state, not self.standard_normal)

    def _map_spec(self, spec: TensorSpec) -> TensorSpec:
        return spec_under_monotonic(self._apply_transform, spec) if self.initialized else spec

    def _extend(self, pipeline: Pipeline, guard: Guard) -> None:
        guard.container(self._buffers)
        if not self.initialized:
            raise Unsupported(f"{type(self).__name__} has no statistics yet")
        if self.loc.requires_grad or self.scale.requires_grad:
            raise Unsupported(f"the statistics of {type(self).__name__} need gradients")
        super()._extend(pipeline, guard)

    def _stage(self, out: Tensor, source: Tensor, envs: int, guard: Guard) -> stepping.Stage:
        row = source.shape[len(self.container.batch_size) :]
        shapes = {self.loc.shape, self.scale.shape}
        fits = out.shape == source.shape and (shapes == {row} or {shape.numel() for shape in shapes} == {1})
        if not fits or {source.dtype, self.loc.dtype, self.scale.dtype} not in ({torch.float32}, {torch.float64}):
            return super()._stage(out, source, envs, guard)
        guard.probe(self.standard_normal.item)
        loc, scale = (guard.tensor(stat, "a statistic", source.dtype) for stat in (self.loc, self.scale))
        return stepping.affine(out, source, loc, scale, envs, bool(self.standard_normal))


class RewardScaling(ObservationNorm):
    """`reward * scale + loc`, or with `standard_normal`, `(reward - loc) / scale`."""

    def __init__(
        self, loc: Any, scale: Any, in_keys: Keys = None, out_keys: Keys = None, standard_normal: bool = False
    ) -> None:
        in_keys = ["reward"] if in_keys is None else in_keys
        super().__init__(loc, scale, in_keys, out_keys, standard_normal=standard_normal, eps=1e-6 * standard_normal)


class VecNorm(Transform):
    """Standardises each key with a running mean and variance, which all the envs of a batch share.

    Each step weighs the past by `decay`; with 1 the statistics are exact. The variance is at least `eps`. By default it
    reads "observation" and "reward". `shapes` gives the statistics a trailing shape, to pool the dimensions before it.
    Called on stored data, or when frozen, it leaves the statistics as they are.
    """

    def __init__(
        self,
        in_keys: Keys = None,
        out_keys: Keys = None,
        shared_td: None = None,
        lock: None = None,
        decay: float = 0.9999,
        eps: float = 1e-4,
        shapes: Sequence[Sequence[int]] | None = None,
    ) -> None:
        super().__init__(["observation", "reward"] if in_keys is None else in_keys, out_keys)
        refuse(self, shared_td=shared_td, lock=lock)
        if not 0 < decay <= 1 or not eps >= 0:
            raise ValueError(f"Expected 0 < decay <= 1 and eps >= 0, got decay={decay} and eps={eps}.")
        if shapes is not None and len(shapes) != len(self.in_keys):
            raise ValueError(f"Expected one shape for each of {self.in_keys}, got {shapes}.")
        self.decay, self.eps, self.shapes, self.frozen = decay, eps, shapes, False
        # For each key: the weight of all samples, their mean, and their weighted squared distance from it, in float64.
        self._moments: dict[NestedKey, tuple[float, Tensor, Tensor]] = {}

    def freeze(self) -> VecNorm:
        self.frozen = True
        return self

    def unfreeze(self) -> VecNorm:
        self.frozen = False
        return self

    def frozen_copy(self) -> VecNorm:
        """A frozen transform that follows these statistics as they change, for evaluation."""
        follower = self.clone().freeze()
        follower._moments = self._moments
        return follower

    def _observe(self, key: NestedKey, rows: Tensor) -> None:
        rows = rows.detach().double()
        if not len(rows):
            return
        if not rows.isfinite().all():
            raise ValueError(f"VecNorm got a NaN or infinite {key!r}, which would spoil its statistics for good.")
        variance, mean = torch.var_mean(rows, 0, correction=0)
        weight, old_mean, spread = self._moments.get(key, (0.0, mean, torch.zeros_like(mean)))
        weight, gap = weight * self.decay, mean - old_mean
        share = len(rows) / (weight + len(rows))
        spread = spread * self.decay + variance * len(rows) + gap.square() * (weight * share)
        self._moments[key] = (weight + len(rows), old_mean + gap * share, spread)

    def _statistics(self, key: NestedKey) -> tuple[Tensor, Tensor]:
        if key not in self._moments:
            raise RuntimeError(f"VecNorm has not seen {key!r} yet: step its env first, or load its state.")
        weight, mean, spread = self._moments[key]
        return mean, (spread / weight).clamp_min(self.eps).sqrt()

    def _standardised(self, key: NestedKey, value: Tensor) -> Tensor:
        mean, deviation = self._statistics(key)
        dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
        return ((value - mean.to(value.device)) / deviation.to(value.device)).to(dtype)

    def _update_and_apply(self, data: TensorDictBase, request: TensorDictBase | None = None) -> TensorDictBase:
        for position, (read, written) in enumerate(self._pairs()):
            if data.get(read, None) is None and self._is_reward(read):
                continue
            value = require(data, read, self)
            if not self.frozen:
                mask = reset_mask(request, value)
                counted = value if mask is None else value[mask.reshape(data.batch_size)]
                shape = value.shape[data.ndim :] if self.shapes is None else self.shapes[position]
                self._observe(read, counted.reshape(-1, *shape))
            data.set(written, self._standardised(read, value))
        return data

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._update_and_apply(next_tensordict)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return self._update_and_apply(tensordict_reset, tensordict)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for read, written in self._pairs():
            data = tensordict if read in tensordict.keys(True) else tensordict.get("next", tensordict)
            data.set(written, self._standardised(read, require(data, read, self)))
        return tensordict

    def _unbounded(self, specs: Composite) -> Composite:
        for read, written in self._pairs():
            if read in specs:
                spec = specs[read]
                specs[written] = Unbounded(
                    spec.shape, spec.device, spec.dtype if spec.dtype.is_floating_point else None
                )
        return specs

    transform_observation_spec = transform_reward_spec = _unbounded  # type: ignore[assignment]

    def to_observation_norm(self) -> ObservationNorm | Transform:
        """Today's statistics as fixed transforms: one `ObservationNorm`, or a `Compose` of them."""
        norms = [ObservationNorm(*self._statistics(r), [r], [w], standard_normal=True) for r, w in self._pairs()]
        return norms[0] if len(norms) == 1 else Compose(*norms)

    def get_extra_state(self) -> dict[str, Any]:
        return {"/".join(as_path(key)): copy.deepcopy(moments) for key, moments in self._moments.items()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        keys = {"/".join(as_path(key)): as_key(key) for key in self.in_keys}
        if not state.keys() <= keys.keys():
            raise KeyError(f"The saved statistics are for {list(state)}, but this VecNorm reads {self.in_keys}.")
        self._moments.clear()
        self._moments.update({keys[name]: copy.deepcopy(tuple(moments)) for name, moments in state.items()})
