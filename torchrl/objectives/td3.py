"""Twin delayed DDPG (Fujimoto et al., arXiv 1802.09477)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor, nn

from torchrl._checks import one_of
from torchrl.data.tensor_specs import Bounded, TensorSpec
from torchrl.modules.exploration_type import ExplorationType, set_exploration_type
from torchrl.objectives._critics import (
    OFF_POLICY_KEYS,
    action_spec_of,
    ensemble_distance,
    scalar_values,
    successor,
    write_priority,
)
from torchrl.objectives._fused.off_policy import FusedTD3
from torchrl.objectives._fused.terms import TermsLane
from torchrl.objectives._keys import takes_tensors
from torchrl.objectives.common import LossModule
from torchrl.objectives.utils import DISTANCES
from torchrl.ops import noise

__all__ = ["TD3Loss"]


class TD3Loss(LossModule):
    """Returns "loss_actor", -Q₁(s, π(s)), and "loss_qvalue", the summed distances from `r + γ min Q'(s', a' + noise)`.

    The noise has deviation `policy_noise`, is clipped to ±`noise_clip`, and the action then to `action_spec` or
    `bounds`. Writes the largest squared "td_error" `[N]` to the batch. `deactivate_vmap` has no effect.
    """

    logged_keys = ()
    _default_keys = {**OFF_POLICY_KEYS, "state_action_value": "state_action_value"}
    out_keys = [
        "loss_actor",
        "loss_qvalue",
        "pred_value",
        "state_action_value_actor",
        "next_state_value",
        "target_value",
    ]
    min_action: Tensor
    max_action: Tensor

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        action_spec: TensorSpec | None = None,
        bounds: tuple[Any, Any] | None = None,
        num_qvalue_nets: int = 2,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        loss_function: str = "smooth_l1",
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        priority_key: NestedKey | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__(reduction, use_prioritized_weights)
        if (action_spec is None) == (bounds is None):
            raise TypeError("TD3Loss needs either action_spec or bounds.")
        if not (policy_noise >= 0 and noise_clip >= 0):
            raise ValueError(f"policy_noise and noise_clip must not be negative, got {policy_noise} and {noise_clip}.")
        self.loss_function = one_of("loss_function", loss_function, DISTANCES)
        self.num_qvalue_nets, self.policy_noise, self.noise_clip = num_qvalue_nets, policy_noise, noise_clip
        self.delay_actor, self.delay_qvalue = delay_actor, delay_qvalue
        shared = list(actor_network.parameters()) if separate_losses else None
        self.convert_to_functional(actor_network, "actor_network", create_target_params=delay_actor)
        self.convert_to_functional(qvalue_network, "qvalue_network", num_qvalue_nets, delay_qvalue, shared)
        if bounds is None:
            spec = action_spec_of(self, action_spec)
            if not isinstance(spec, Bounded):
                raise TypeError(f"TD3Loss needs a Bounded action_spec, or bounds; got {spec}.")
            bounds = spec.space.low, spec.space.high
        for name, bound in zip(("min_action", "max_action"), map(torch.as_tensor, bounds), strict=True):
            while bound.ndim > 1 and (bound == bound[0]).all():  # the batch of the env that the spec came from
                bound = bound[0]
            self.register_buffer(name, bound.clone() * 1.0)
        if not (self.min_action <= self.max_action).all():
            raise ValueError(f"bounds must be (low, high), got {bounds}.")
        self.set_keys(priority=priority_key)
        self.make_value_estimator()
        self._terms_lane = TermsLane(TD3Loss, FusedTD3)

    @property
    def in_keys(self) -> list[NestedKey]:
        return self._transition_keys("actor_network", "qvalue_network")

    def _action(self, data: TensorDictBase, target: bool) -> Tensor:
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            return self._networks["actor_network"](data, self.tensor_keys.action, target=target)

    def _qvalues(self, data: TensorDictBase, action: Tensor | None = None, **which: bool) -> Tensor:
        given = None if action is None else {self.tensor_keys.action: action}
        return scalar_values(
            self._networks["qvalue_network"](data, self.tensor_keys.state_action_value, given, **which)
        )

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        values = self._qvalues(tensordict, self._action(tensordict, target=False), frozen=True)
        return self._reduce(-values[0], tensordict), {"state_action_value_actor": values.detach()}

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad():
            after = successor(tensordict, self, *self._networks.values())
            action = self._action(after, target=True)
            smoothing = noise.normal(action.shape, action.dtype, action.device) * self.policy_noise
            action = action + smoothing.clamp(-self.noise_clip, self.noise_clip)
            action = action.clamp(self.min_action.to(action), self.max_action.to(action))
            next_value = self._qvalues(after, action, target=True).amin(0)
            target = self.value_estimator.value_estimate(tensordict, next_value=next_value[..., None]).squeeze(-1)
        predictions = self._qvalues(tensordict)
        loss, values = ensemble_distance(predictions, target, self.loss_function), predictions.detach()
        figures = {"pred_value": values, "next_state_value": next_value, "target_value": target}
        return self._reduce(loss, tensordict), {"td_error": (values - target).square(), **figures}

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._output(self._terms_lane(self, tensordict) or self._outputs(tensordict))

    def _outputs(self, tensordict: TensorDictBase) -> dict[str, Tensor]:
        loss_actor, actor_figures = self.actor_loss(tensordict)
        loss_qvalue, figures = self.value_loss(tensordict)
        write_priority(tensordict, self, figures.pop("td_error").amax(0))
        return {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, **actor_figures, **figures}
