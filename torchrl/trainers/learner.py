"""One batch in, one update."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer

from torchrl._checks import suggestion, whole_number
from torchrl.objectives import LossModule, TargetNetUpdater
from torchrl.ops.lanes import Explanation, Guard, Lane, Unsupported, explain
from torchrl.trainers._fused.update import FusedUpdate


@dataclass(frozen=True)
class OptimizerStep:
    """An optimiser, and what it minimises: the sum of `terms`, by default all whose names start with "loss".

    Its gradients are scaled down to `max_grad_norm`, and it steps at every `every`-th update.
    """

    optimizer: Optimizer
    terms: Sequence[str] | None = None
    max_grad_norm: float | None = None
    every: int = 1

    def __post_init__(self) -> None:
        whole_number("every", self.every)
        if self.terms is not None:
            object.__setattr__(self, "terms", (self.terms,) if isinstance(self.terms, str) else tuple(self.terms))
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, or None for no clipping, got {self.max_grad_norm}.")

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def terms_among(self, available: Iterable[str]) -> list[str]:
        available = list(available)
        terms = [name for name in available if name.startswith("loss")] if self.terms is None else list(self.terms)
        for term in terms or ["loss"]:
            if term not in available:
                raise KeyError(f"The loss has no term {term!r}, only {available}.{suggestion(term, available)}")
        return terms


def check_finite(terms: Mapping[str, float], update: int) -> None:
    for name, value in terms.items():
        if not math.isfinite(value):
            raise FloatingPointError(
                f"{name} is {value} at update {update}, so the parameters were left as they were. Look for NaN or "
                "huge values in the observations and rewards, or lower the learning rate."
            )


class Learner:
    """Holds a loss, its optimiser steps and its target updaters, and is the one place that calls `backward`.

    All gradients are taken from one call of the loss, and then the optimisers step in order. The target updaters step
    at every `target_every`-th update. Gradients are not left on the parameters.

    A stock DQN, DDPG, TD3, SAC or clipped PPO loss over MLPs, with Adam or AdamW, runs as a fused native update;
    `torchrl.explain(learner)` says whether it does.
    """

    def __init__(
        self,
        loss: nn.Module,
        steps: Optimizer | OptimizerStep | Sequence[Optimizer | OptimizerStep],
        target_updaters: TargetNetUpdater | Sequence[TargetNetUpdater] = (),
        target_every: int = 1,
    ) -> None:
        self.loss = loss
        given = steps if isinstance(steps, Sequence) else [steps]
        self.steps = [step if isinstance(step, OptimizerStep) else OptimizerStep(step) for step in given]
        if not self.steps or not all(isinstance(step.optimizer, Optimizer) for step in self.steps):
            raise TypeError("A Learner needs one or more optimisers, or OptimizerSteps around them.")
        self.target_updaters = list(target_updaters) if isinstance(target_updaters, Sequence) else [target_updaters]
        self.target_every = whole_number("target_every", target_every)
        self.updates = 0
        self._lane: Lane[FusedUpdate] = Lane()

    def update(self, batch: TensorDictBase) -> dict[str, float]:
        """Returns the terms that were minimised, and the loss's figures. A term that is not finite raises instead."""
        number = self.updates + 1
        fused = self._lane.get(self._fuse, key=self.loss)
        metrics = None if fused is None else fused(batch, number)
        if metrics is None:
            metrics = self._general_update(batch, number)
        for updater in self.target_updaters if number % self.target_every == 0 else ():
            updater.step()
        self.updates = number
        return metrics

    def _bound(self, batch: TensorDictBase) -> tuple[Callable[[TensorDictBase], dict[str, float]], list[Guard]]:
        """`update` for one batch whose memory is refilled, without the checks, and the guards that would make them."""
        Guard().stock(self, Learner)
        fused = self._lane.get(self._fuse, key=self.loss)
        update = None if fused is None else fused.bound(batch)
        if update is None:
            raise Unsupported("the update is not fused")
        updaters = [updater._bound() for updater in self.target_updaters]

        def bound(batch: TensorDictBase) -> dict[str, float]:
            number = self.updates + 1
            metrics = update(number)
            if metrics is None:
                return self.update(batch.clone())
            for step, _ in updaters if number % self.target_every == 0 else ():
                step()
            self.updates = number
            return metrics

        guards = [self._lane.guard, *(guard for _, guard in updaters if guard is not None)]
        for guard in guards:
            guard.mark_written()
        return bound, guards

    def _fuse(self, guard: Guard) -> FusedUpdate:
        steps = list(self.steps)
        guard.probe(lambda: list(map(id, self.steps)) == list(map(id, steps)))
        return FusedUpdate(self.loss, steps, guard)

    def _explain(self) -> Explanation:
        fused = self._lane.get(self._fuse, key=self.loss)
        obstacle = self._lane.reason if fused is None else fused.obstacle
        if obstacle is None:
            return Explanation("Learner", "fused update")
        loss = explain(self.loss) if isinstance(self.loss, LossModule) else Explanation("", "general")
        return Explanation("Learner", loss.lane, (f"no fused update: {obstacle}", *loss.obstacles))

    def _general_update(self, batch: TensorDictBase, number: int) -> dict[str, float]:
        due = [step for step in self.steps if number % step.every == 0]
        with torch.enable_grad():
            output = dict(self.loss(batch).items())
            terms = [step.terms_among(output) for step in due]
            for name in (name for names in terms for name in names if output[name].numel() != 1):
                raise ValueError(f"The term {name!r} must be a scalar, got shape {list(output[name].shape)}.")
            totals = [functools.reduce(torch.add, (output[name] for name in names)) for names in terms]
        metrics = {name: output[name].item() for names in terms for name in names}
        check_finite(metrics, number)
        gradients = [
            _gradients(total, step, retain=step is not due[-1]) for step, total in zip(due, totals, strict=True)
        ]
        for step, pairs in zip(due, gradients, strict=True):
            step.optimizer.zero_grad()
            for parameter, gradient in pairs:
                parameter.grad = gradient
            if step.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(step.parameters(), step.max_grad_norm)
            step.optimizer.step()
            step.optimizer.zero_grad()
        logged = getattr(self.loss, "logged_keys", None)
        for name, value in output.items():
            is_logged = not name.startswith("loss") if logged is None else name in logged
            if is_logged and isinstance(value, Tensor) and value.numel() == 1:
                metrics[name] = value.item()
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "loss": self.loss.state_dict(),
            "optimizers": [step.optimizer.state_dict() for step in self.steps],
            "target_updaters": [updater.state_dict() for updater in self.target_updaters],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loss.load_state_dict(state["loss"])
        for step, saved in zip(self.steps, state["optimizers"], strict=True):
            step.optimizer.load_state_dict(copy.deepcopy(saved))  # torch would share the tensors with `state`
        for updater, saved in zip(self.target_updaters, state["target_updaters"], strict=True):
            updater.load_state_dict(saved)
        self.updates = state["updates"]


def _gradients(total: Tensor, step: OptimizerStep, retain: bool) -> list[tuple[Tensor, Tensor]]:
    trained = [parameter for parameter in step.parameters() if parameter.requires_grad]
    if not trained:
        return []
    found = torch.autograd.grad(total, trained, retain_graph=retain, allow_unused=True) if total.requires_grad else []
    # Autograd may hand one tensor to two parameters, or an expanded one, and clipping writes in place.
    pairs = [
        (p, g.clone(memory_format=torch.contiguous_format) if not g.is_sparse else g)
        for p, g in zip(trained, found, strict=False)
        if g is not None
    ]
    if not pairs:
        raise ValueError(
            "An optimiser holds none of the parameters that its terms depend on. Build it from the loss's own, such as "
            "`loss.qvalue_network_params.values(True, True)`: an ensemble's are new tensors."
        )
    return pairs
