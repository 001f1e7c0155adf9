"""Transforms that follow each episode. Their state travels in the data, so partial resets need nothing from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from torchrl._checks import whole_number
from torchrl.data._layout import as_key, as_keys, as_path, put, require, sibling
from torchrl.data._pipeline import Pipeline
from torchrl.data.tensor_specs import Bounded, Categorical, Composite, TensorSpec, Unbounded
from torchrl.ops import reverse_scan, stepping
from torchrl.ops.lanes import Guard, Unsupported
from torchrl.transforms.base import Keys, Transform


def zeros_for(spec: TensorSpec, env: Any, data: TensorDictBase) -> Any:
    """`spec.zero()`, with the batch shape of `data` where an env takes its batch shape from its input."""
    return spec.zero(data.batch_size[: data.ndim - len(env.batch_size)])


def _needs_env(transform: Transform) -> Any:
    if transform.container is None:
        raise RuntimeError(f"{type(transform).__name__} works only inside a TransformedEnv.")
    return transform.parent


class StepCounter(Transform):
    """Writes `step_count`, 0 at a reset. At `max_steps` it sets `truncated`, and `done` if `update_done`."""

    def __init__(
        self,
        max_steps: int | None = None,
        truncated_key: str = "truncated",
        step_count_key: str = "step_count",
        update_done: bool = True,
    ) -> None:
        super().__init__()
        self.max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
        self.truncated_key, self.step_count_key, self.update_done = truncated_key, step_count_key, update_done

    def _groups(self) -> list[tuple[NestedKey, NestedKey, NestedKey]]:
        """The keys of the count, `truncated` and `done`, wherever the env resets."""
        names = (self.step_count_key, self.truncated_key, "done")
        return [tuple(sibling(key, name) for name in names) for key in _needs_env(self).reset_keys]  # type: ignore[misc]

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        for count, truncated, done in self._groups():
            flag = tensordict_reset.get(done)
            put(tensordict_reset, count, torch.zeros_like(flag, dtype=torch.int64))
            if self.max_steps is not None and tensordict_reset.get(truncated, None) is None:
                put(tensordict_reset, truncated, torch.zeros_like(flag))
        return tensordict_reset

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for count_key, truncated, done in self._groups():
            count = require(tensordict, count_key, self) + 1
            put(next_tensordict, count_key, count)
            if self.max_steps is not None:
                over = count >= self.max_steps
                for key in (truncated, done) if self.update_done else (truncated,):
                    put(next_tensordict, key, over | next_tensordict.get(key, False))
        return next_tensordict

    def _add_counts(self, specs: Composite) -> Composite:
        for count, _, done in self._groups():
            flag = self.parent.full_done_spec[done]
            specs[count] = Bounded(
                0, self.max_steps or torch.iinfo(torch.int64).max, flag.shape, flag.device, torch.int64
            )
        return specs

    transform_observation_spec = transform_state_spec = _add_counts  # type: ignore[assignment]

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        for _, truncated, done in self._groups() if self.max_steps is not None else ():
            done_spec[truncated] = done_spec[done].clone()
        return done_spec

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise RuntimeError("StepCounter works only inside a TransformedEnv.")

    def _extend(self, pipeline: Pipeline, guard: Guard) -> None:
        guard.stock(self, StepCounter)
        if not self.update_done:
            raise Unsupported("StepCounter has update_done=False")
        if self.step_count_key in pipeline.outputs:
            raise Unsupported(f"two StepCounters write {self.step_count_key!r}")
        done = truncated = pipeline.output("done", self)
        if self.max_steps is not None:
            if self.truncated_key not in pipeline.outputs:
                pipeline.stages.append(
                    stepping.flag(pipeline.new_output(self.truncated_key, torch.bool), False, pipeline.envs)
                )
            truncated = pipeline.outputs[self.truncated_key]
        count = pipeline.carried[self.step_count_key] = pipeline.new_output(self.step_count_key, torch.int64)
        pipeline.stages.append(stepping.counter(count, self.max_steps, truncated, done, pipeline.envs))


class RewardSum(Transform):
    """Writes each reward's running sum as `episode_<name>`, 0 at a reset. An episode's total is under "next".

    `reset_keys` is accepted for compatibility: a sum restarts whenever its part of the env does.
    """

    def __init__(
        self, in_keys: Keys = None, out_keys: Keys = None, reset_keys: Keys = None, *, reward_spec: bool = False
    ) -> None:
        super().__init__(in_keys, out_keys or [])
        self.reset_keys, self.reward_spec = as_keys(reset_keys), reward_spec

    def _pairs(self, inverse: bool = False) -> list[tuple[NestedKey, NestedKey]]:
        if inverse:
            return []
        rewards = self.in_keys or (["reward"] if self.container is None else self.parent.reward_keys)
        totals = self.out_keys or [sibling(key, f"episode_{as_path(key)[-1]}") for key in rewards]
        if len(totals) != len(rewards):
            raise ValueError(f"RewardSum needs one output key for each of {rewards}, got {totals}.")
        return list(zip(rewards, totals, strict=True))

    def _total_specs(self) -> dict[NestedKey, TensorSpec]:
        env = _needs_env(self)
        known = env.observation_spec.clone().update(env.full_reward_spec)
        return {total: Unbounded(known[key].shape, known[key].device, known[key].dtype) for key, total in self._pairs()}

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        env = self.parent
        for reward, total in self._pairs():
            spec = env.full_reward_spec.get(reward, None) or env.observation_spec[reward]
            tensordict_reset.set(total, zeros_for(spec, env, tensordict_reset))
        return tensordict_reset

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for reward, total in self._pairs():
            put(next_tensordict, total, require(tensordict, total, self) + require(next_tensordict, reward, self))
        return next_tensordict

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Sums stored rewards along the last batch dimension, restarting after each `("next", "done")`."""
        if "time" not in tensordict.names[-1:]:
            raise ValueError('RewardSum needs stored data whose last batch dimension is named "time".')
        data, time = tensordict.get("next", tensordict), tensordict.ndim - 1
        for key, total in self._pairs():
            reward = require(data, key, self)
            done = data.get(sibling(key, "done"), None)
            done = data.get("done", torch.zeros_like(reward, dtype=torch.bool)) if done is None else done
            goes_on = ~done.reshape(*done.shape, *[1] * (reward.ndim - done.ndim)).roll(1, time)
            data.set(total, reverse_scan(reward.flip(time), goes_on.flip(time), time).flip(time))
        return tensordict

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return observation_spec if self.reward_spec else observation_spec.update(self._total_specs())

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return reward_spec.update(self._total_specs()) if self.reward_spec else reward_spec

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        return state_spec.update(self._total_specs())

    def _extend(self, pipeline: Pipeline, guard: Guard) -> None:
        guard.stock(self, RewardSum)
        for key, total_key in self._pairs():
            reward = pipeline.output(key, self)
            is_scalar = reward.dtype is torch.float32 and reward.shape == (*pipeline.batch_size, 1)
            if self.reward_spec or not is_scalar or total_key in pipeline.outputs:
                raise Unsupported(f"RewardSum of {key!r} is not one new float32 observation for each env")
            total = pipeline.carried[total_key] = pipeline.new_output(total_key, torch.float32)
            pipeline.stages.append(stepping.running_sum(total, reward, pipeline.envs))


class InitTracker(Transform):
    """Writes `is_init`: True after a reset, False after a step."""

    def __init__(self, init_key: str = "is_init") -> None:
        super().__init__()
        self.init_key = init_key

    def _mark(self, data: TensorDictBase, value: bool) -> TensorDictBase:
        for key in _needs_env(self).reset_keys:
            put(data, sibling(key, self.init_key), torch.full_like(data.get(sibling(key, "done")), value))
        return data

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._mark(next_tensordict, False)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return self._mark(tensordict_reset, True)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise RuntimeError("InitTracker works only inside a TransformedEnv.")

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        env = _needs_env(self)
        for key in env.reset_keys:
            flag = env.full_done_spec[sibling(key, "done")]
            observation_spec[sibling(key, self.init_key)] = Categorical(2, flag.shape, flag.device, torch.bool)
        return observation_spec

    def _extend(self, pipeline: Pipeline, guard: Guard) -> None:
        guard.stock(self, InitTracker)
        pipeline.stages.append(stepping.flag(pipeline.new_output(self.init_key, torch.bool), True, pipeline.envs))


class TensorDictPrimer(Transform):
    """Adds entries at each reset, such as a recurrent state, and carries them on unless the policy writes new ones.

    Give their specs as `primers` or by name. They start at `default_value` (a number, a function, or one for each key;
    by default 0), or `random`. Specs without the env's batch shape are expanded to it, unless `expand_specs` is False.
    """

    def __init__(
        self,
        primers: Composite | Mapping | None = None,
        random: bool | None = None,
        default_value: float | Callable | Mapping | None = None,
        reset_key: NestedKey | None = None,
        expand_specs: bool | None = None,
        **specs: TensorSpec,
    ) -> None:
        super().__init__()
        if primers is not None and specs:
            raise TypeError(f"Give the specs either as `primers` or by name, not both; got {list(specs)} by name.")
        if random and default_value is not None:
            raise TypeError("Give either random=True or a default_value, not both.")
        self.primers = Composite(specs if primers is None else primers).clone()
        self.random, self.expand_specs, self.reset_key = random, expand_specs, reset_key
        keys = self.primers.keys(True, True)
        if isinstance(default_value, Mapping):
            self.default_value = {as_key(key): value for key, value in default_value.items()}
            if set(self.default_value) != set(keys):
                raise KeyError(f"default_value must have the keys {keys}, got {list(self.default_value)}.")
        else:
            self.default_value = dict.fromkeys(keys, default_value or 0)

    def _batched(self, batch_size: torch.Size) -> Composite:
        has_batch = all(spec.shape[: len(batch_size)] == batch_size for spec in self.primers.values())
        if self.expand_specs or (self.expand_specs is None and not has_batch):
            return self.primers.expand(batch_size + self.primers.shape)
        return Composite(self.primers, shape=batch_size)

    def _prime(self, data: TensorDictBase, specs: Composite, leading: torch.Size) -> TensorDictBase:
        for key in self.default_value:
            start, spec = self.default_value[key], specs[key]
            value = spec.rand(leading) if self.random else spec.zero(leading)
            data.set(key, value if self.random else value.copy_(torch.as_tensor(start() if callable(start) else start)))
        return data

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        env = _needs_env(self)
        leading = tensordict_reset.batch_size[: tensordict_reset.ndim - len(env.batch_size)]
        return self._prime(tensordict_reset, self._batched(env.batch_size), leading)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for key in self.default_value:
            if next_tensordict.get(key, None) is None:
                written: Tensor | None = tensordict.get(as_key(("next", key)), None)
                next_tensordict.set(key, require(tensordict, key, self) if written is None else written)
        return next_tensordict

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._prime(tensordict, self.primers, tensordict.batch_size[: tensordict.ndim - self.primers.ndim])

    def _add_specs(self, specs: Composite) -> Composite:
        return specs.update(self._batched(specs.shape))

    transform_observation_spec = transform_state_spec = _add_specs  # type: ignore[assignment]
