"""Advantage actor-critic (Mnih et al., arXiv 1602.01783)."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from torchrl.objectives._policy_gradient import PolicyGradientLoss


class A2CLoss(PolicyGradientLoss):
    """Maximises `log π(a | s) * advantage`. For the keywords, keys and other terms, see `PolicyGradientLoss`."""

    _keeps_zero_critic_term = True

    def _objective(
        self, batch: TensorDictBase, distribution: Any, log_prob: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return log_prob * self._advantage(batch, log_prob), {}

    def loss_critic(self, tensordict: TensorDictBase) -> tuple[Tensor, Tensor | None]:
        """The critic's term for each row, and the share of clipped values."""
        return self._critic_terms(tensordict)[:2]
