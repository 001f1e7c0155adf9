"""Soft actor-critic (Haarnoja et al., arXiv 1801.01290 and 1812.05905)."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor, nn

from torchrl._checks import one_of
from torchrl.data._layout import require
from torchrl.data.tensor_specs import TensorSpec
from torchrl.modules import TanhNormal
from torchrl.objectives._critics import (
    OFF_POLICY_KEYS,
    action_spec_of,
    ensemble_distance,
    scalar_values,
    successor,
    write_priority,
)
from torchrl.objectives._fused.off_policy import FusedSAC
from torchrl.objectives._fused.terms import TermsLane
from torchrl.objectives._keys import takes_tensors
from torchrl.objectives.common import LossModule
from torchrl.objectives.utils import DISTANCES, distance_loss
from torchrl.objectives.value.advantages import without_terminal_nans

__all__ = ["SACLoss"]

Part = tuple[Tensor, dict[str, Tensor]]


class SACLoss(LossModule):
    """Returns "loss_actor", "loss_qvalue" and "loss_alpha", with "alpha" and "entropy". Writes "td_error" `[N]`.

    The critics are `num_qvalue_nets` new copies of `qvalue_network`, in `qvalue_network_params`. A `value_network`
    selects the first paper's form, with a "loss_value". `target_entropy="auto"` is minus the size of the action.
    With `separate_losses`, parameters shared with the actor are trained by its term alone. Terminal states may hold
    NaN; `skip_done_states` also keeps it out of layers that mix rows. `deactivate_vmap` has no effect.
    """

    logged_keys = ("alpha", "entropy")
    _default_keys = {
        **OFF_POLICY_KEYS,
        "value": "state_value",
        "state_action_value": "state_action_value",
        "log_prob": None,
    }
    log_alpha: Tensor
    _target_entropy: Tensor

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        value_network: nn.Module | None = None,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        delay_value: bool = True,
        priority_key: NestedKey | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__(reduction, use_prioritized_weights)
        self.loss_function = one_of("loss_function", loss_function, DISTANCES)
        self.num_qvalue_nets, self.fixed_alpha, self.action_spec = num_qvalue_nets, fixed_alpha, action_spec
        self.delay_actor, self.delay_qvalue, self.delay_value = delay_actor, delay_qvalue, delay_value
        # TanhNormal lets a NaN through, to be masked in the target. Other distributions may refuse it.
        kinds = {getattr(module, "distribution_class", None) for module in actor_network.modules()}
        self._cleans_terminal_states = skip_done_states or kinds != {None, TanhNormal}
        shared = list(actor_network.parameters()) if separate_losses else None
        self.convert_to_functional(actor_network, "actor_network", create_target_params=delay_actor)
        if value_network is not None:
            self.convert_to_functional(value_network, "value_network", None, delay_value, shared)
        self.convert_to_functional(qvalue_network, "qvalue_network", num_qvalue_nets, delay_qvalue, shared)

        self.min_alpha, self.max_alpha = min_alpha or 0.0, math.inf if max_alpha is None else max_alpha
        if not (0 <= self.min_alpha <= self.max_alpha and (alpha_init > 0 or (fixed_alpha and alpha_init == 0))):
            raise ValueError("Expected 0 <= min_alpha <= max_alpha, and a positive alpha_init (or a fixed 0).")
        like = next(self.parameters())
        self.register_buffer("alpha_init", like.new_tensor(alpha_init))
        log_alpha = self.alpha_init.log()
        self.log_alpha = nn.Buffer(log_alpha) if fixed_alpha else nn.Parameter(log_alpha)
        # NaN stands for "auto" until the first batch, or a reader of `target_entropy`, settles it.
        self.register_buffer(
            "_target_entropy", like.new_tensor(math.nan if target_entropy == "auto" else float(target_entropy))
        )
        self.set_keys(priority=priority_key)
        self.make_value_estimator()
        self._terms_lane = TermsLane(SACLoss, FusedSAC)

    @property
    def in_keys(self) -> list[NestedKey]:
        return self._transition_keys(*self._networks)

    @property
    def out_keys(self) -> list[str]:
        value = ["loss_value"] if "value_network" in self._networks else []
        return ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy", *value]

    @property
    def target_entropy(self) -> Tensor:
        if not torch.compiler.is_compiling() and math.isnan(self._target_entropy):
            spec = action_spec_of(self, self.action_spec)
            if spec is None:
                raise RuntimeError(
                    "target_entropy='auto' needs an action_spec, an actor with a spec, or a first batch."
                )
            self._target_entropy.fill_(-math.prod(spec.shape[-1:]))
        return self._target_entropy

    def _settle_target_entropy(self, action: Tensor, log_prob: Tensor) -> None:
        """One action is what one log-probability covers, whatever batch the spec came with."""
        goal = self._target_entropy
        if torch.compiler.is_compiling() or math.isnan(goal):
            goal.copy_(goal.nan_to_num(-math.prod(action.shape[log_prob.ndim :])))

    @property
    def _alpha(self) -> Tensor:
        if self.min_alpha > 0 or self.max_alpha < math.inf:
            self.log_alpha.data.clamp_(math.log(self.min_alpha) if self.min_alpha else None, math.log(self.max_alpha))
        return self.log_alpha.detach().exp()

    def _sample(self, data: TensorDictBase) -> tuple[Tensor, Tensor]:
        distribution = self._networks["actor_network"].distribution(data)
        if type(distribution) is TanhNormal:
            return distribution.rsample_with_log_prob()
        action = distribution.rsample()
        return action, distribution.log_prob(action)

    def _qvalues(self, data: TensorDictBase, action: Tensor | None = None, **which: bool) -> Tensor:
        given = None if action is None else {self.tensor_keys.action: action}
        return scalar_values(
            self._networks["qvalue_network"](data, self.tensor_keys.state_action_value, given, **which)
        )

    def _soft_value(self, data: TensorDictBase, target: bool) -> tuple[Tensor, Tensor]:
        """`min Q(s, a) - α log π(a | s)` for a fresh action, and that log-probability."""
        action, log_prob = self._sample(data)
        if not target:
            self._settle_target_entropy(action, log_prob)
        values = self._qvalues(data, action, target=target, frozen=True)
        value = values.amin(0) if target else values.min(0).values  # amin is faster, but its backward pass is slower
        if value.shape != log_prob.shape:
            raise ValueError(
                f"The critics give values {list(value.shape)}, but the actor log-probabilities {list(log_prob.shape)}."
            )
        return torch.addcmul(value, self._alpha, log_prob, value=-1), log_prob

    def actor_loss(self, tensordict: TensorDictBase) -> Part:
        value, log_prob = self._soft_value(tensordict, target=False)
        return self._reduce(-value, tensordict), {"log_prob": log_prob.detach()}

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """The temperature's term, for each row."""
        log_alpha = self.log_alpha.clamp_min(-1e30) if self.fixed_alpha else self.log_alpha  # a fixed α may be 0
        return log_alpha * -(log_prob + self.target_entropy)

    def qvalue_loss(self, tensordict: TensorDictBase) -> Part:
        keys, has_value_network = self.tensor_keys, "value_network" in self._networks
        require(tensordict, keys.action, self)
        with torch.no_grad():
            after = successor(tensordict, self, *self._networks.values())
            if has_value_network:
                next_value = self._networks["value_network"](after, keys.value, target=True)
            else:
                if self._cleans_terminal_states:
                    inputs = [key for network in self._networks.values() for key in network.in_keys]
                    after = without_terminal_nans(after, self.value_estimator.transition(tensordict)[2], inputs)
                next_value = self._soft_value(after, target=True)[0].unsqueeze(-1)
            target = self.value_estimator.value_estimate(tensordict, next_value=next_value).squeeze(-1)
        predictions = self._qvalues(tensordict)
        loss = ensemble_distance(predictions, target, self.loss_function)
        error = (predictions.detach() - target).abs().amax(0)
        if has_value_network:  # the first paper's scale: the mean over critics, and the squared error
            loss, error = loss / len(predictions), error.square()
        return self._reduce(loss, tensordict), {"td_error": error}

    qvalue_v1_loss = qvalue_v2_loss = qvalue_loss

    def value_loss(self, tensordict: TensorDictBase) -> Part:
        prediction = scalar_values(self._networks["value_network"](tensordict, self.tensor_keys.value))
        with torch.no_grad():
            target, _ = self._soft_value(tensordict, target=True)
        return self._reduce(distance_loss(prediction, target, self.loss_function), tensordict), {}

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._output(self._terms_lane(self, tensordict) or self._outputs(tensordict))

    def _outputs(self, tensordict: TensorDictBase) -> dict[str, Tensor]:
        loss_qvalue, figures = self.qvalue_loss(tensordict)
        loss_actor, drawn = self.actor_loss(tensordict)
        loss_alpha = self._reduce(self.alpha_loss(drawn["log_prob"]), tensordict)
        terms = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "loss_alpha": loss_alpha}
        if "value_network" in self._networks:
            terms["loss_value"] = self.value_loss(tensordict)[0]
        write_priority(tensordict, self, figures["td_error"])
        return {**terms, "alpha": self._alpha, "entropy": -self._average(drawn["log_prob"], tensordict)}
