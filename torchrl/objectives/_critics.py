"""What the off-policy losses share."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from torchrl.data._layout import as_key, put, require
from torchrl.data.tensor_specs import TensorSpec
from torchrl.modules.tensordict_module.qvalue import action_leaf
from torchrl.objectives._keys import TRANSITION_KEYS, WEIGHT_KEY
from torchrl.objectives._network import Network
from torchrl.objectives.utils import distance_loss

OFF_POLICY_KEYS: dict[str, NestedKey | None] = {
    "action": "action",
    **TRANSITION_KEYS,
    "priority": "td_error",
    "priority_weight": WEIGHT_KEY,
}


def successor(batch: TensorDictBase, loss: Any, *networks: Network) -> TensorDictBase:
    """The "next" entry, which must hold each input of the networks that the root holds, the action aside."""
    after = require(batch, "next", loss)
    for key in (key for network in networks for key in network.in_keys):
        if key != loss.tensor_keys.action and after.get(key, None) is None and batch.get(key, None) is not None:
            require(batch, as_key(("next", key)), loss)
    return after


def scalar_values(values: Tensor) -> Tensor:
    """A critic's output `[..., 1]` without that last dimension."""
    if values.shape[-1:] != (1,):
        raise ValueError(f"A critic's output must end with a dimension of size 1, got shape {list(values.shape)}.")
    return values.squeeze(-1)


def ensemble_distance(predictions: Tensor, target: Tensor, loss_function: str) -> Tensor:
    """The distances of predictions `[members, ...]` from one target, summed over the members."""
    if predictions.shape[1:] != target.shape:
        raise ValueError(f"Values of shape {list(predictions.shape[1:])} do not fit targets of {list(target.shape)}.")
    return distance_loss(predictions, target.expand_as(predictions), loss_function).sum(0)


def ddpg_figures(value: Tensor, target: Tensor) -> dict[str, Tensor]:
    figures = {"td_error": (value - target).square(), "pred_value": value, "target_value": target}
    return {**figures, "pred_value_max": value.max(), "target_value_max": target.max()}


def action_spec_of(loss: Any, given: TensorSpec | None) -> TensorSpec | None:
    """The action's spec: the one given to the loss, or else the actor's."""
    spec = getattr(loss.actor_network, "spec", None) if given is None else given
    return action_leaf(spec, loss.tensor_keys.action)


def write_priority(batch: TensorDictBase, loss: Any, error: Tensor) -> None:
    put(batch, loss.tensor_keys.priority, error)
