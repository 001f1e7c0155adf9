"""Deep Q-learning (Mnih et al. 2015)."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey
from torch import Tensor, nn

from torchrl._checks import one_of
from torchrl.data._layout import require
from torchrl.data.tensor_specs import TensorSpec
from torchrl.modules import QValueActor, QValueModule
from torchrl.modules.exploration_type import ExplorationType, set_exploration_type
from torchrl.modules.tensordict_module.qvalue import action_space_of, value_of_action
from torchrl.objectives._critics import OFF_POLICY_KEYS, successor, write_priority
from torchrl.objectives._fused.off_policy import FusedDQN
from torchrl.objectives._fused.terms import TermsLane
from torchrl.objectives._keys import takes_tensors
from torchrl.objectives.common import LossModule
from torchrl.objectives.utils import DISTANCES, distance_loss


class DQNLoss(LossModule):
    """The distance of Q(s, a) from `r + γ max Q'(s', ·)`, as "loss". Writes the squared "td_error" `[N, 1]`.

    `value_network` is a `QValueActor`, or a plain module from the observation to the action values. `double_dqn` lets
    the trained network choose the next action (van Hasselt et al., arXiv 1509.06461).
    """

    logged_keys = ()
    _default_keys = {
        **OFF_POLICY_KEYS,
        "advantage": "advantage",
        "value_target": "value_target",
        "value": "chosen_action_value",
        "action_value": "action_value",
    }
    out_keys = ["loss"]

    def __init__(
        self,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        double_dqn: bool = False,
        action_space: str | TensorSpec | None = None,
        priority_key: NestedKey | None = None,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__(reduction, use_prioritized_weights)
        if double_dqn and not delay_value:
            raise ValueError("double_dqn needs a target network: leave delay_value=True.")
        if not isinstance(value_network, TensorDictModuleBase):
            value_network = QValueActor(value_network, action_space=action_space or "one_hot")
        heads = [module.action_space for module in value_network.modules() if isinstance(module, QValueModule)]
        self.action_space = action_space_of(action_space or (heads or ["one_hot"])[-1])
        self._network_action_space = (heads or [self.action_space])[-1]
        self.loss_function = one_of("loss_function", loss_function, DISTANCES)
        self.delay_value, self.double_dqn = delay_value, double_dqn
        self.convert_to_functional(value_network, "value_network", create_target_params=delay_value)
        self.set_keys(priority=priority_key)
        self.make_value_estimator()
        self._terms_lane = TermsLane(DQNLoss, FusedDQN)

    @property
    def in_keys(self) -> list[NestedKey]:
        return self._transition_keys("value_network")

    def _next_value(self, batch: TensorDictBase) -> Tensor:
        keys, network = self.tensor_keys, self._networks["value_network"]
        after = successor(batch, self, network)
        if not self.double_dqn:
            return network(after, keys.value, target=True)
        values = network(after, keys.action_value, target=True)
        return value_of_action(values, network(after, keys.action), self._network_action_space)

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._output(self._terms_lane(self, tensordict) or self._outputs(tensordict))

    def _outputs(self, tensordict: TensorDictBase) -> dict[str, Tensor]:
        keys = self.tensor_keys
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            values = self._networks["value_network"](tensordict, keys.action_value)
            with torch.no_grad():
                target = self.value_estimator.value_estimate(tensordict, next_value=self._next_value(tensordict))
        prediction = value_of_action(values, require(tensordict, keys.action, self), self.action_space)
        loss = distance_loss(prediction, target, self.loss_function).squeeze(-1)
        write_priority(tensordict, self, (prediction.detach() - target).square())
        return {"loss": self._reduce(loss, tensordict)}
