"""What an env's specs promise about each step, worked out once, and the checks that hold both sides to it."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from torchrl.data._layout import as_path, entries, put, require, sibling, wrap
from torchrl.data.tensor_specs import Binary, Categorical, MultiCategorical, NonTensor, OneHot, Stacked, TensorSpec
from torchrl.envs._mdp import key_tree, lift
from torchrl.envs._specs import SpecsOwner


def _squeezed(shape: Any) -> list[int]:
    return [size for size in shape if size != 1]


class Contract:
    """The keys and shapes of one env. Shapes leave out the batch, which a stateless env takes from its input."""

    def __init__(self, env: SpecsOwner) -> None:
        def leaves(group: str) -> list[tuple[NestedKey, Any, tuple[int, ...] | None]]:
            return [
                (key, spec, None if isinstance(spec, NonTensor | Stacked) else tuple(spec.shape[env.ndim :]))
                for key, spec in env._group(group).items(True, True)
                if spec is not None
            ]

        self.name = type(env).__name__
        self.observations, self.rewards, self.flags, self.actions = map(
            leaves, ("observation", "reward", "done", "action")
        )
        flags = {key: shape for key, _, shape in self.flags}
        self.flag_groups = [
            (key, sibling(key, "terminated"), sibling(key, "truncated"), sibling(key, "truncated") in flags, shape)
            for key, shape in flags.items()
            if as_path(key)[-1] == "done"
        ]
        self.ends = [(key, sibling(key, "done")) for key in env.reset_keys]
        self._dropped = key_tree(("next", *env.reward_keys))
        self.actions_checked = False

    def step_mdp(self, tensordict: TensorDictBase) -> TensorDictBase:
        return lift(tensordict, require(tensordict, "next", "step_mdp"), self._dropped, None)

    def any_done(self, data: TensorDictBase) -> bool:
        for _, key in self.ends:
            done = data.get(key, None)
            if done is not None and (done.item() if done.numel() == 1 else done.any()):
                return True
        return False

    def check_actions(self, tensordict: TensorDictBase, thoroughly: bool = False) -> None:
        """Checks shapes always, and values on an env's first step or if `thoroughly`."""
        for key, spec, shape in self.actions:
            action = require(tensordict, key, f"{self.name}.step")
            if shape is None:
                continue
            expected = (*tensordict.batch_size, *shape)
            if action.shape != expected and _squeezed(action.shape) != _squeezed(expected):
                raise ValueError(_misfit(key, spec, f"expected shape {list(expected)}, got {list(action.shape)}"))
            if (thoroughly or not self.actions_checked) and not torch.compiler.is_compiling():
                _check_values(key, spec, action.reshape(expected))
        self.actions_checked = True

    def conform(self, data: Any, method: str, batch_size: torch.Size | None, copy: bool) -> TensorDictBase:
        """What `_step` or `_reset` returned, with its flags completed. `copy` protects it from an env that reuses it."""
        if not isinstance(data, TensorDictBase):
            raise TypeError(f"{self.name}.{method} must return a TensorDict, got {type(data).__name__}.")
        if method == "_step" and "next" in entries(data):
            data = data.get("next")
        data = _cloned(data) if copy else data
        if batch_size is not None and data.batch_size != batch_size:
            try:
                data.batch_size = batch_size
            except RuntimeError:
                raise ValueError(
                    f"{self.name}.{method} must return batch_size {list(batch_size)}, got {list(data.batch_size)}."
                ) from None
        for key, _, shape in self.observations:
            self._fitted(data, key, shape, method)
        for key, spec, shape in self.rewards if method == "_step" else ():
            reward = self._fitted(data, key, shape, method)
            if shape is not None and (reward.dtype is not spec.dtype or reward.ndim != data.ndim + len(shape)):
                data.set(key, reward.to(spec.dtype).reshape(*data.batch_size, *shape))
        self._complete_flags(data, method)
        return data

    def _fitted(self, data: TensorDictBase, key: NestedKey, shape: tuple[int, ...] | None, method: str) -> Any:
        value = data.get(key, None)
        if value is None:
            raise KeyError(f"{self.name}.{method} must return {key!r}, but gave only {list(data.keys(True, True))}.")
        if shape is not None:
            expected = (*data.batch_size, *shape)
            if value.shape != expected and _squeezed(value.shape) != _squeezed(expected) and -1 not in shape:
                raise ValueError(
                    f"{self.name}.{method} returned {key!r} with shape {list(value.shape)}, but its spec "
                    f"says {list(expected)}."
                )
        return value

    def _flag(self, data: TensorDictBase, key: NestedKey, shape: Any, method: str) -> Tensor | None:
        flag = data.get(key, None)
        if flag is None or (flag.dtype is torch.bool and flag.shape == (*data.batch_size, *shape)):
            return flag
        return self._fitted(data, key, shape, method).bool().reshape(*data.batch_size, *shape)

    def _complete_flags(self, data: TensorDictBase, method: str) -> None:
        for done_key, terminated_key, truncated_key, declares_truncated, shape in self.flag_groups:
            done = self._flag(data, done_key, shape, method)
            terminated = self._flag(data, terminated_key, shape, method)
            truncated = self._flag(data, truncated_key, shape, method)
            if done is None and terminated is None:
                if method == "_step" and truncated is None:
                    raise KeyError(f"{self.name}._step must return {done_key!r} or {terminated_key!r}.")
                device = next((spec.device for _, spec, _ in self.flags), None)
                terminated = torch.zeros((*data.batch_size, *shape), dtype=torch.bool, device=device)
            if terminated is None:
                terminated = done.clone() if truncated is None else done & ~truncated  # type: ignore[union-attr, operator]
            else:
                done = terminated.clone() if done is None else done | terminated
            if truncated is not None:
                done = done | truncated  # type: ignore[operator]
            elif declares_truncated:
                truncated = done & ~terminated  # type: ignore[operator]
            put(data, done_key, done)
            put(data, terminated_key, terminated)
            if truncated is not None:
                put(data, truncated_key, truncated)


def _cloned(data: TensorDictBase) -> TensorDictBase:
    if type(data) is not TensorDict:
        return data.clone()
    values = {name: v.clone() if isinstance(v, Tensor) else _cloned(v) for name, v in entries(data).items()}
    return wrap(values, data.batch_size, data.device)


def _misfit(key: NestedKey, spec: TensorSpec, problem: str) -> str:
    hint = ""
    if isinstance(spec, OneHot):
        hint = " The env takes one-hot vectors; for indices, build it with categorical_action_encoding=True."
    elif isinstance(spec, Categorical | MultiCategorical):
        hint = " The env takes indices."
    return f"The action {key!r} does not fit the env's spec {spec}: {problem}.{hint}"


def _check_values(key: NestedKey, spec: TensorSpec, action: Tensor) -> None:
    """Bounds are not checked: a Gaussian policy exceeds them, and simulators clip."""
    if action.is_floating_point() and not action.isfinite().all():
        raise ValueError(_misfit(key, spec, f"got {action}"))
    if not spec.dtype.is_floating_point or isinstance(spec, OneHot | Categorical | MultiCategorical | Binary):
        cast = action.detach().to(spec.device, spec.dtype)
        is_choice = isinstance(spec, OneHot | Categorical | MultiCategorical | Binary)
        if not torch.allclose(cast.double(), action.detach().double().to(spec.device), atol=1e-5) or (
            is_choice and not spec.is_in(cast)
        ):
            raise ValueError(_misfit(key, spec, f"got {action}"))
