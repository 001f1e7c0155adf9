"""Transforms that shift and scale, by fixed or by running statistics."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from torchrl._checks import refuse, whole_number
from torchrl.data._layout import as_path, require
from torchrl.data._pipeline import Pipeline
from torchrl.data.tensor_specs import TensorSpec, Unbounded
from torchrl.ops import stepping
from torchrl.ops.lanes import Guard, Unsupported
from torchrl.transforms.base import Compose, Keys, Transform, holder_of
from torchrl.transforms.elementwise import Elementwise, spec_under_monotonic
from torchrl.transforms.stateful import Stateful


def _as_float(value: Any) -> Tensor:
    tensor = torch.as_tensor(value).detach()
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


class ObservationNorm(Elementwise):
    """`x * scale + loc`, or with `standard_normal`, `(x - loc) / scale`. Leave both out to set them by `init_stats`.

    A `scale` that is nearer to 0 than `eps` becomes `eps`.
    """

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
        self.register_buffer("loc", None if loc is None else _as_float(loc))
        self.register_buffer("scale", None if scale is None else _as_float(scale))
        if scale is not None:
            if not (self.loc.isfinite().all() and self.scale.isfinite().all()):
                raise ValueError(f"loc and scale must be finite, got {loc} and {scale}.")
            self.scale = self.scale.where(self.scale.abs() >= self.eps, self.eps)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        for name in ("loc", "scale"):  # their shapes come from the data, so a new transform does not know them
            saved, own = state_dict.get(prefix + name), getattr(self, name)
            if saved is not None and (own is None or own.shape != saved.shape):
                self.register_buffer(name, saved.to(self.standard_normal.device, copy=True))
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.empty_cache()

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

        A rollout `[*B, T, ...]` is reduced over `reduce_dim`, which must include time; `keep_dims` stay with size 1.
        `cat_dim` has no effect, as one rollout gives all the frames.
        """
        if self.initialized:
            raise RuntimeError("loc and scale are already set.")
        if key is None and len(self.in_keys) != 1:
            raise ValueError(f"Say with `key` which of {self.in_keys} to take the statistics from.")
        env = self._env()
        steps = -(-whole_number("num_iter", num_iter, 2) // env.batch_size.numel())
        rollout, key = env.rollout(steps, break_when_any_done=False), key or self.in_keys[0]
        data = _as_float(require(holder_of(key, rollout), key, self))
        dims = range(data.ndim)
        reduced = [dims[dim] for dim in ([reduce_dim] if isinstance(reduce_dim, int) else reduce_dim)]
        kept = {dims[dim] for dim in keep_dims or ()}
        if not {env.ndim, *kept} <= set(reduced):
            raise ValueError(
                f"reduce_dim={reduce_dim} must include keep_dims and time, which is dimension {env.ndim} of "
                f"{list(data.shape)}."
            )
        std, mean = torch.std_mean(data, reduced, keepdim=True)
        dropped = [dim for dim in reduced if dim not in kept]
        mean, std = mean.squeeze(dropped), std.squeeze(dropped)
        if not (mean.isfinite().all() and std.isfinite().all()):
            raise RuntimeError(f"The statistics of {key!r} are not finite: mean {mean}, deviation {std}.")
        std = std.where(std >= self.eps, 1.0)  # a constant feature is only centred
        self.loc, self.scale = (mean, std) if self.standard_normal else (-mean / std, 1 / std)
        self.empty_cache()

    def _affine(self, value: Tensor, standardise: bool) -> Tensor:
        loc, scale = self.loc, self.scale
        if loc is None:
            raise RuntimeError(f"{type(self).__name__} has no loc and scale yet: call init_stats, or load them.")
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


class _Moments(NamedTuple):
    """The total weight of the samples so far, and their weighted mean and variance in float64."""

    weight: float
    mean: Tensor
    variance: Tensor


class VecNorm(Stateful):
    """Standardises each key with a running mean and variance, which all the envs of a batch share, as do clones.

    Each update weighs the past by `decay`; with 1 the statistics are exact. The variance is at least `eps`. By default
    it reads "observation" and "reward". `shapes` gives the statistics a trailing shape, to pool the dimensions before
    it. Stored data updates the statistics too, unless the transform is frozen.
    """

    standard_normal = True

    def __init__(
        self,
        in_keys: Keys = None,
        out_keys: Keys = None,
        shared_td: None = None,
        lock: None = None,
        decay: float = 0.9999,
        eps: float = 1e-4,
        shapes: Sequence[Sequence[int]] | None = None,
        new_api: bool | None = None,
    ) -> None:
        super().__init__(["observation", "reward"] if in_keys is None else in_keys, out_keys)
        refuse(self, shared_td=shared_td, lock=lock, new_api=new_api)
        if not 0 < decay <= 1 or not eps > 0:
            raise ValueError(f"Expected 0 < decay <= 1 and eps > 0, got decay={decay} and eps={eps}.")
        if shapes is not None and len(shapes) != len(self.in_keys):
            raise ValueError(f"Expected one shape for each of {self.in_keys}, got {shapes}.")
        self.decay, self.eps, self.shapes, self.frozen = decay, eps, shapes, False

    def freeze(self) -> Self:
        """Stops updating the statistics."""
        self.frozen = True
        return self

    def unfreeze(self) -> Self:
        self.frozen = False
        return self

    def frozen_copy(self) -> Self:
        """A frozen transform that follows these statistics as they change, for evaluation."""
        return self.clone().freeze()

    def _observe(self, key: NestedKey, value: Tensor, batch_ndim: int, counted: Tensor | None) -> None:
        shape = value.shape[batch_ndim:] if self.shapes is None else tuple(self.shapes[self.in_keys.index(key)])
        old = self._memory.get(key)
        if value.shape[value.ndim - len(shape) :] != shape or (old is not None and old.mean.shape != shape):
            expected = shape if old is None else old.mean.shape
            raise ValueError(f"VecNorm has statistics of shape {list(expected)} for {key!r}, got {list(value.shape)}.")
        rows = (value if counted is None else value[counted]).detach().double().reshape(-1, *shape)
        count = rows.shape[0]
        if count == 0:
            return
        if not math.isfinite(rows.sum().item()):
            raise ValueError(f"VecNorm got a NaN or infinite {key!r}, which would spoil its statistics for good.")
        if old is None:
            self._memory[key] = _Moments(count, rows.mean(0), rows.var(0, correction=0))
            return
        weight = old.weight * self.decay + count
        share, mean = count / weight, old.mean.to(rows.device)
        gap = (rows[0] if count == 1 else rows.mean(0)) - mean
        variance = old.variance.to(rows.device).addcmul(gap, gap, value=share).mul_(1 - share)
        if count > 1:
            variance.add_(rows.var(0, correction=0), alpha=share)
        self._memory[key] = _Moments(weight, mean.add(gap, alpha=share), variance)

    def _statistics(self, key: NestedKey, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
        moments = self._memory.get(key)
        if moments is None:
            raise RuntimeError(f"VecNorm has not seen {key!r} yet: step its env first, or load its state.")
        return moments.mean.to(device), moments.variance.to(device).clamp_min(self.eps).sqrt_()

    def _after_reset(self, key: NestedKey, value: Tensor, batch_ndim: int, restarts: Tensor | None) -> Tensor:
        if not self.frozen:
            self._observe(key, value, batch_ndim, restarts)
        mean, deviation = self._statistics(key, value.device)
        return (value - mean).div_(deviation).to(_float_dtype(value.dtype))

    def _after_step(self, key: NestedKey, value: Tensor, batch_ndim: int) -> Tensor:
        return self._after_reset(key, value, batch_ndim, None)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for read, written in self._pairs():
            data = holder_of(read, tensordict)
            data.set(written, self._after_step(read, require(data, read, self), data.ndim))
        return tensordict

    def denorm(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A shallow copy with the standardised values turned back, under `in_keys`."""
        tensordict = tensordict.copy()
        for read, written in self._pairs():
            data = holder_of(written, tensordict)
            if (value := data.get(written, None)) is not None:
                mean, deviation = self._statistics(read, value.device)
                data.set(read, (value * deviation + mean).to(value.dtype))
        return tensordict

    def _map_spec(self, spec: TensorSpec) -> TensorSpec:
        return Unbounded(spec.shape, spec.device, _float_dtype(spec.dtype))

    @property
    def loc(self) -> TensorDict:
        """The mean of each key seen so far."""
        return TensorDict(
            {key: self._statistics(key)[0].to(torch.get_default_dtype(), copy=True) for key in self._memory}
        )

    @property
    def scale(self) -> TensorDict:
        """The standard deviation of each key seen so far."""
        return TensorDict({key: self._statistics(key)[1].to(torch.get_default_dtype()) for key in self._memory})

    def to_observation_norm(self) -> Transform:
        """Today's statistics as fixed transforms: one `ObservationNorm`, or a `Compose` of them."""
        norms = []
        for read, written in self._pairs():
            mean, deviation = self._statistics(read)
            norms.append(ObservationNorm(mean.clone(), deviation, [read], [written], standard_normal=True, eps=0))
        return norms[0] if len(norms) == 1 else Compose(*norms)

    def get_extra_state(self) -> dict[str, Tensor]:
        return {
            name: torch.as_tensor(value, dtype=torch.float64).clone()
            for key, moments in self._memory.items()
            for name, value in zip(_state_names(key), moments, strict=True)
        }

    def set_extra_state(self, state: Mapping[str, Tensor]) -> None:
        saved = {key: names for key in self.in_keys if (names := _state_names(key))[0] in state}
        if set(state.keys()) != {name for names in saved.values() for name in names}:
            raise KeyError(f"The saved statistics are {list(state.keys())}, but this VecNorm reads {self.in_keys}.")
        self._memory.clear()
        for key, names in saved.items():
            weight, mean, variance = (state[name].to(torch.float64, copy=True) for name in names)
            self._memory[key] = _Moments(weight.item(), mean, variance)


def _state_names(key: NestedKey) -> list[str]:
    return ["/".join((*as_path(key), field)) for field in _Moments._fields]


def _float_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()
