"""Random actions for the general lane, drawn many steps at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase

from torchrl.data._layout import put
from torchrl.data.tensor_specs import Binary, Bounded, Categorical, OneHot, TensorSpec, Unbounded
from torchrl.envs._in_place import FIRST_CHUNK

if TYPE_CHECKING:
    from torchrl.envs.common import EnvBase

_STOCK_SAMPLERS = {kind.rand for kind in (Binary, Bounded, Categorical, OneHot, Unbounded)}
_SPLIT_AT_ONCE = 32  # steps; far cheaper than one index for each


def _watch(spec: Any) -> Callable[[], bool]:
    """A function that says whether `spec` still allows the values that it does now."""
    if not isinstance(spec, Bounded):
        return lambda: getattr(spec, "mask", None) is None
    low, high = spec.low, spec.high
    versions = low._version, high._version
    return lambda: spec.space.low is low and spec.space.high is high and (low._version, high._version) == versions


def _can_draw_ahead(spec: TensorSpec) -> bool:
    if type(spec).rand not in _STOCK_SAMPLERS or getattr(spec, "mask", None) is not None:
        return False
    return not (isinstance(spec, Bounded) and (spec.low.is_inference() or spec.high.is_inference()))


def _drawn_ahead(spec: TensorSpec, leading: torch.Size, left: int, may_stop_early: bool) -> Iterator[torch.Tensor]:
    size = FIRST_CHUNK if may_stop_early else left
    while left:
        drawn = spec.rand((min(size, left), *leading))
        left, size = left - len(drawn), 2 * size
        for start in range(0, len(drawn), _SPLIT_AT_ONCE):
            yield from torch.unbind_copy(drawn[start : start + _SPLIT_AT_ONCE])  # type: ignore[misc,func-returns-value]


def random_policy(env: EnvBase, max_steps: int, may_stop_early: bool) -> Callable[[TensorDictBase], TensorDictBase]:
    """`env.rand_action`, for up to `max_steps` calls. It draws ahead for as long as the env's action spec stays put.

    The chunks are those of the native rollout, so one seed gives both lanes the same actions.
    """
    contract = env._contract
    if len(contract.actions) != 1 or not env._samples_specs() or not _can_draw_ahead(contract.actions[0][1]):
        return env.rand_action
    key, spec, _ = contract.actions[0]
    is_unchanged, actions = _watch(spec), None

    def act(tensordict: TensorDictBase) -> TensorDictBase:
        nonlocal actions
        if env._contract is not contract or not is_unchanged():
            return env.rand_action(tensordict)
        if actions is None:
            actions = _drawn_ahead(spec, tensordict.batch_size[: tensordict.ndim - env.ndim], max_steps, may_stop_early)
        put(tensordict, key, next(actions))
        return tensordict

    # A nested action needs its group's batch shape, which `rand_action` takes from the spec.
    return act if isinstance(key, str) else env.rand_action
