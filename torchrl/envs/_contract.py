"""What an env's specs promise about each step, worked out once, and the checks that hold both sides to it."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from torchrl.data._layout import as_path, entries, fetch, put, require, sibling, wrap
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
        self._stepper_name, self._done_specs = f"{self.name}.step", env._group("done")
        self.observations, self.rewards, self.flags, self.actions = map(
            leaves, ("observation", "reward", "done", "action")
        )
        flags = {key: shape for key, _, shape in self.flags}
        self.done_keys = [key for key in flags if as_path(key)[-1] == "done"]
        # For each "done": the key of the group that holds it (None at the root), and whether it declares "truncated".
        self._flag_groups = [(as_path(key)[:-1] or None, sibling(key, "truncated") in flags) for key in self.done_keys]
        self.ends = [(key, sibling(key, "done")) for key in env.reset_keys]
        self.reward_keys = [key for key in env.reward_keys if key not in env.state_keys]  # a state must carry on
        self._dropped = key_tree(("next", *self.reward_keys))
        self._declared = key_tree((*env.observation_keys, *env.state_keys, *env.done_keys))
        self._actions_checked = False
        # What `_step` and `_reset` last returned, and the casts that it needed. The same form needs no second check.
        self._accepted: dict[str, tuple[list, list]] = {"_step": ([], []), "_reset": ([], [])}

    def step_mdp(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Extras that only "next" holds stay behind, so that all steps have the same keys."""
        return lift(tensordict, require(tensordict, "next", "step_mdp"), self._dropped, None, self._declared)

    def any_done(self, data: TensorDictBase) -> bool:
        for _, key in self.ends:
            done = fetch(data, key)
            if done is not None and (done.item() if done.numel() == 1 else done.any()):
                return True
        return False

    def check_actions(self, tensordict: TensorDictBase, thoroughly: bool = False) -> None:
        """Checks shapes always, and values on an env's first step or if `thoroughly`."""
        for key, spec, shape in self.actions:
            if shape is None:
                if isinstance(spec, NonTensor):
                    require(tensordict, key, self._stepper_name)
                continue
            action, expected = require(tensordict, key, self._stepper_name), (*tensordict.batch_size, *shape)
            if action.shape != expected and _squeezed(action.shape) != _squeezed(expected):
                raise ValueError(_misfit(key, spec, f"expected shape {list(expected)}, got {list(action.shape)}"))
            if (thoroughly or not self._actions_checked) and not torch.compiler.is_compiling():
                _check_values(key, spec, action.reshape(expected))
        self._actions_checked = True

    def conform(self, data: Any, method: str, batch_size: torch.Size | None) -> TensorDictBase:
        """A copy of what `_step` or `_reset` returned (the env may reuse it), checked and with its flags completed."""
        if type(data) is not TensorDict and not isinstance(data, TensorDictBase):
            raise TypeError(f"{self.name}.{method} must return a TensorDict, got {type(data).__name__}.")
        form: list[Any] = [batch_size]
        data = _cloned(data, form)
        if method == "_step" and (after := fetch(data, "next")) is not None:
            data = after
        if batch_size is not None and data.batch_size != batch_size:
            try:
                data.batch_size = batch_size
            except RuntimeError:
                raise ValueError(
                    f"{self.name}.{method} must return batch_size {list(batch_size)}, got {list(data.batch_size)}."
                ) from None
        accepted, casts = self._accepted[method]
        if form != accepted:
            casts = self._checked_casts(data, method)
            self._accepted[method] = form, casts
        for key, dtype, shape in casts:
            put(data, key, fetch(data, key).to(dtype).reshape(shape))
        self.complete_flags(data, method)
        return data

    @property
    def casts_steps(self) -> bool:
        """Whether the latest `_step` returned a reward or a flag in another dtype or shape."""
        return bool(self._accepted["_step"][1])

    def _checked_casts(self, data: TensorDictBase, method: str) -> list[tuple[NestedKey, torch.dtype, tuple[int, ...]]]:
        """Checks keys and shapes. Returns the rewards and flags that need another dtype or a dimension of size 1."""
        for key, spec, shape in self.observations:
            if not isinstance(spec, Stacked):
                self._fitted(data, key, shape, method)
        rewards = [(key, spec.dtype, shape) for key, spec, shape in self.rewards if method == "_step"]
        flags = [(key, torch.bool, shape) for key, _, shape in self.flags if data.get(key, None) is not None]
        casts = []
        for key, dtype, shape in rewards + flags:
            if shape is not None:
                value, expected = self._fitted(data, key, shape, method), (*data.batch_size, *shape)
                if value.dtype is not dtype or value.shape != expected:
                    casts.append((key, dtype, expected))
        return casts

    def _fitted(self, data: TensorDictBase, key: NestedKey, shape: tuple[int, ...] | None, method: str) -> Any:
        value = data.get(key, None)
        if value is None:
            raise KeyError(f"{self.name}.{method} must return {key!r}, but gave only {list(data.keys(True, True))}.")
        if shape is not None:
            expected = (*data.batch_size, *shape)
            if not isinstance(value, Tensor):
                raise TypeError(f"{self.name}.{method} must return {key!r} as a tensor, got {type(value).__name__}.")
            if value.shape != expected and _squeezed(value.shape) != _squeezed(expected) and -1 not in shape:
                raise ValueError(
                    f"{self.name}.{method} returned {key!r} with shape {list(value.shape)}, but its spec "
                    f"says {list(expected)}."
                )
        return value

    def complete_flags(self, data: TensorDictBase, method: str) -> None:
        """Derives the flags that are missing from those that are there, and makes "done" cover the other two."""
        for position, (group, declares_truncated) in enumerate(self._flag_groups):
            node = data if group is None else data.get(group, None)
            values = {} if node is None else entries(node) if type(node) is TensorDict else node
            done, terminated, truncated = values.get("done"), values.get("terminated"), values.get("truncated")
            if done is None and terminated is None:
                key = self.done_keys[position]
                if method == "_step" and truncated is None:
                    raise KeyError(f"{self.name}._step must return {key!r} or {sibling(key, 'terminated')!r}.")
                leading = data.batch_size[: data.ndim - self._done_specs.ndim]
                if node is None:
                    node = self._done_specs[group].empty().zero(leading)
                    node = data.set(group, node).get(group)
                terminated = self._done_specs[key].zero(leading).bool()
                put(node, "terminated", terminated)
            for name, flag in completed_flags(declares_truncated, done, terminated, truncated).items():
                put(node, name, flag.clone() if flag is done or flag is terminated else flag)


def completed_flags(declares_truncated: bool, done: Any, terminated: Any, truncated: Any) -> dict[str, Tensor]:
    """The flags to add or replace, given "done" or "terminated". One may be the very tensor that was given."""
    if terminated is None:
        terminated = done if truncated is None else done & ~truncated
        flags = {"terminated": terminated}
    else:
        done = terminated if done is None else done | terminated
        flags = {"done": done}
    if truncated is not None:
        flags["done"] = done | truncated
    elif declares_truncated:
        flags["truncated"] = done & ~terminated
    return flags


def _cloned(data: TensorDictBase, form: list[Any]) -> TensorDictBase:
    """A copy of `data`. Its keys, shapes and dtypes are added to `form`."""
    if type(data) is not TensorDict:
        form.append(object())  # equal to nothing, so that such data is always checked
        return data.clone()
    values, batch_size = {}, data.batch_size
    for name, value in entries(data).items():
        if isinstance(value, Tensor):
            values[name] = value.clone()
            form += name, value.shape, value.dtype
        else:
            form.append(name)
            values[name] = _cloned(value, form)
    form.append(batch_size)
    return wrap(values, batch_size, data.device)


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
