"""Networks and optimisers, as the settings describe them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn, optim

from torchrl.algorithms._config import Settings
from torchrl.modules import MLP
from torchrl.trainers import Learner, OptimizerStep

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}


def mlp(settings: Settings, inputs: int, outputs: int) -> MLP:
    return MLP(inputs, outputs, num_cells=settings.hidden, activation_class=_ACTIVATIONS[settings.activation])


def adam(
    settings: Settings,
    parameters: Iterable[Tensor],
    terms: Sequence[str] | None = None,
    every: int = 1,
    eps: float = 1e-8,
) -> OptimizerStep:
    return OptimizerStep(optim.Adam(parameters, settings.lr, eps=eps), terms, settings.max_grad_norm, every)


def schedules(settings: Settings, learner: Learner) -> list[Callable[[Any, int], None]]:
    """The phases that change the learner's settings after each round."""

    def anneal_lr(batch: Any, frames: int) -> None:
        for step in learner.steps:
            for group in step.optimizer.param_groups:
                group["lr"] = settings.lr * max(0.0, 1 - frames / settings.frames)

    return [anneal_lr] if settings.anneal_lr else []
