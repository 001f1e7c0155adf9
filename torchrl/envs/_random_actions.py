"""Random actions for the general lane, drawn many steps at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensordict import TensorDictBase

from torchrl.data._layout import put
from torchrl.data.tensor_specs import Binary, Bounded, Categorical, OneHot, TensorSpec, Unbounded
from torchrl.envs._in_place import FIRST_CHUNK

if TYPE_CHECKING:
    from torchrl.envs.common import EnvBase

_STOCK_SAMPLERS = {kind.rand for kind in (Binary, Bounded, Categorical, OneHot, Unbounded)}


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


def random_policy(env: EnvBase, max_steps: int, may_stop_early: bool) -> Callable[[TensorDictBase], TensorDictBase]:
    """`env.rand_action`, for up to `max_steps` calls. It draws ahead for as long as the env's action spec stays put.

    The chunks are those of the native rollout, so one seed gives both lanes the same actions.
    """
    contract = env._contract
    if len(contract.actions) != 1 or not env._samples_specs() or not _can_draw_ahead(contract.actions[0][1]):
        return env.rand_action
    key, spec, _ = contract.actions[0]
    is_unchanged, drawn, used, size, left = _watch(spec), None, 0, 0, max_steps

    def act(tensordict: TensorDictBase) -> TensorDictBase:
        nonlocal drawn, used, size, left
        if env._contract is not contract or not is_unchanged():
            return env.rand_action(tensordict)
        if used == size:
            size = min(left, 2 * size or FIRST_CHUNK) if may_stop_early else left
            leading = tensordict.batch_size[: tensordict.ndim - env.ndim]
            drawn, used, left = spec.rand((size, *leading)), 0, left - size
        put(tensordict, key, drawn.select(0, used))  # type: ignore[union-attr]
        used += 1
        return tensordict

    # A nested action needs its group's batch shape, which `rand_action` takes from the spec.
    return act if isinstance(key, str) else env.rand_action
