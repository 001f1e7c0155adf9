"""Several envs as one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase, maybe_dense_stack
from torch import nn

from torchrl._checks import whole_number
from torchrl.data._layout import entries, fetch, wrap
from torchrl.data._pipeline import Pipeline
from torchrl.data.tensor_specs.stacked import stack
from torchrl.envs._in_place import checked_pipeline
from torchrl.envs._specs import INPUTS, OUTPUTS
from torchrl.envs.common import EnvBase
from torchrl.ops import stepping
from torchrl.ops.lanes import Guard, Unsupported


def _one_each(value: Any, count: int, name: str) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"Expected one {name} for each of the {count} envs, got {len(value)}.")
    return list(value)


def _stacked(parts: Sequence[Any]) -> Any:
    """One entry of each env, stacked. Lazily, where they differ in keys or shapes."""
    first = parts[0]
    if isinstance(first, torch.Tensor):
        return torch.stack(tuple(parts))
    if all(type(part) is TensorDict and part.batch_size == first.batch_size for part in parts):
        rows = list(map(entries, parts))
        if all(row.keys() == rows[0].keys() for row in rows):
            with contextlib.suppress(RuntimeError):  # shapes differ
                values = {name: _stacked([row[name] for row in rows]) for name in rows[0]}
                return wrap(values, torch.Size((len(parts), *first.batch_size)), first.device)
    return maybe_dense_stack(list(parts))


class SerialEnv(EnvBase):
    """`num_workers` envs that step in turn in this process, as one env whose batch shape starts with their number.

    `create_env_fn` and `create_env_kwargs` are one for all, or a list. An unknown attribute gives the list of the envs'
    own. `use_buffers`, `pin_memory`, `serial_for_single` and `mp_start_method` are accepted, and have no effect.
    """

    _returns_fresh_data = True

    def __init__(
        self,
        num_workers: int,
        create_env_fn: Callable[..., EnvBase] | Sequence[Callable[..., EnvBase]],
        *,
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        device: Any = None,
        use_buffers: bool | None = None,
        pin_memory: bool = False,
        serial_for_single: bool = False,
        mp_start_method: str | None = None,
    ) -> None:
        count = whole_number("num_workers", num_workers)
        makers = _one_each(create_env_fn, count, "create_env_fn")
        keywords = _one_each(create_env_kwargs or {}, count, "create_env_kwargs")
        envs = [
            make if isinstance(make, EnvBase) else make(**kwargs) for make, kwargs in zip(makers, keywords, strict=True)
        ]
        if not all(isinstance(env, EnvBase) for env in envs):
            raise TypeError(f"create_env_fn must return an EnvBase, got {[type(env).__name__ for env in envs]}.")
        if len({id(_innermost(env)) for env in envs}) != count:
            raise ValueError("create_env_fn must make a new env each time, but it returned the same one.")
        if len({env.batch_size for env in envs}) != 1:
            raise ValueError(f"The envs must have one batch_size, got {[list(env.batch_size) for env in envs]}.")
        super().__init__(
            device=envs[0].device if device is None else device,
            batch_size=(count, *envs[0].batch_size),
            allow_done_after_reset=any(env._allow_done_after_reset for env in envs),
        )
        self.num_workers = count
        self._envs: Any = nn.ModuleList(envs)
        for group in INPUTS + OUTPUTS:
            self._stack_specs(group)
        self._single_task = all(make is makers[0] for make in makers)

    def _stack_specs(self, group: str) -> None:
        self._set_group(group, stack([env._group(group) for env in self._envs]))

    def __getattr__(self, name: str) -> Any:
        envs = vars(self).get("_modules", {}).get("_envs")
        if name == "_envs" and envs is not None:
            return envs
        if name.startswith("_") or envs is None:
            raise AttributeError(name)
        values = [getattr(env, name) for env in envs]
        if all(callable(value) and not isinstance(value, nn.Module) for value in values):
            return lambda *args, **kwargs: [method(*args, **kwargs) for method in values]
        return values

    def _members(self, tensordict: TensorDictBase, mask_keys: list[Any]) -> list[tuple[EnvBase, TensorDictBase, bool]]:
        """Each env with its part of `tensordict`, and whether a mask selects it."""
        masks = [mask for key in mask_keys if (mask := fetch(tensordict, key)) is not None]
        chosen = [True] * self.num_workers
        if masks:
            chosen = torch.cat([mask.reshape(self.num_workers, -1) for mask in masks], 1).any(1).tolist()
        parts = tensordict.unbind(0)
        return [
            (env, part if env.device in (None, part.device) else part.to(env.device), selected)
            for env, part, selected in zip(self._envs, parts, chosen, strict=True)
        ]

    @staticmethod
    def _filled(results: list[TensorDictBase | None], envs: Any, groups: Sequence[str]) -> TensorDictBase:
        """Stacks the results, with zeros for the envs that were left alone."""
        skipped = [position for position, result in enumerate(results) if result is None]
        made = next(((env, result) for env, result in zip(envs, results, strict=True) if result is not None), None)
        for position in skipped:
            results[position] = zeros = envs[position]._group(groups[0]).zero()
            for group in groups[1:]:
                zeros.update(envs[position]._group(group).zero())
            if made is not None:  # entries that no spec declares
                extras = made[1].exclude(*(name for group in groups for name in made[0]._group(group)))
                zeros.update(extras.apply(torch.zeros_like, filter_empty=False))
        return _stacked(results)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        results = [
            env._checked_step(part) if chosen else None for env, part, chosen in self._members(tensordict, ["_step"])
        ]
        return self._filled(results, self._envs, OUTPUTS)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        if tensordict is None:
            return _stacked([env._checked_reset(None, **kwargs) for env in self._envs])
        members = self._members(tensordict, self.reset_keys)
        results = [env._checked_reset(part, **kwargs) if chosen else None for env, part, chosen in members]
        return self._filled(results, self._envs, ("observation", "done"))

    def add_truncated_keys(self) -> Self:
        for env in self._envs:
            env.add_truncated_keys()
        self._stack_specs("done")
        return self

    def _seed_envs(self, seed: int | None, static_seed: bool) -> int | None:
        for env in self._envs:
            seed = env._seed_envs(seed, static_seed)
        return seed

    def _pipeline(self, guard: Guard) -> Pipeline:
        guard.stock(self, SerialEnv)
        guard.container(self._envs._modules)
        members = [checked_pipeline(env, guard) for env in self._envs]
        first, size = members[0], members[0].envs
        shapes = [{key: (a.shape, a.dtype) for key, a in (*m.inputs.items(), *m.outputs.items())} for m in members]
        if any(s != shapes[0] for s in shapes) or any(m.carried.keys() != first.carried.keys() for m in members):
            raise Unsupported("the envs of the SerialEnv differ in keys or shapes")
        inputs = {key: torch.stack([array] * len(members)) for key, array in first.inputs.items()}
        outputs = {key: torch.stack([array] * len(members)) for key, array in first.outputs.items()}
        carried = {key: outputs[key] for key in first.carried}
        stages = []
        for rank, member in enumerate(members):
            given = [(member.inputs[key], inputs[key]) for key in inputs]
            given += [(member.carried[key], carried[key]) for key in carried]
            copies_in = [stepping.copy(own, joint[rank], size) for own, joint in given]
            copies_out = [stepping.copy(outputs[key][rank], own, size) for key, own in member.outputs.items()]
            stages.append(stepping.member([*copies_in, *member.stages, *copies_out], rank * size, size))
        return Pipeline(self.batch_size, inputs, outputs, stages, carried)

    def _close(self) -> None:
        for env in self._envs:
            env.close()


def _innermost(env: EnvBase) -> EnvBase:
    inner = env._modules.get("base_env")
    return _innermost(inner) if isinstance(inner, EnvBase) else env
