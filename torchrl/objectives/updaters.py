"""Moves a loss's target parameters towards the trained ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchrl._checks import whole_number
from torchrl.ops.lanes import Guard, Lane, Unsupported
from torchrl.ops.optim import Polyak

if TYPE_CHECKING:
    from torchrl.objectives.common import LossModule


class TargetNetUpdater:
    """Call `step` after each optimiser step. Making an updater sets the targets equal to the trained networks."""

    def __init__(self, loss_module: LossModule) -> None:
        self.loss_module = loss_module
        networks = getattr(loss_module, "_networks", {}).values()
        self._networks = [network for network in networks if network.target_params is not None]
        if not self._networks:
            raise ValueError(f"{type(loss_module).__name__} has no target parameters: check its delay_* keywords.")
        self.init_()

    def _pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        targets = [tensor for network in self._networks for tensor in network.tensors(target=True)]
        return targets, [tensor for network in self._networks for tensor in network.tensors()]

    @torch.no_grad()
    def init_(self) -> None:
        """Copies the trained networks into the targets."""
        for target, source in zip(*self._pairs(), strict=True):
            target.copy_(source)

    def step(self) -> None:
        raise NotImplementedError

    def _bound(self) -> tuple[Callable[[], None], Guard | None]:
        """`step`, for a caller that checks and marks the guard itself."""
        Guard().stock(self, HardUpdate)
        return self.step, None

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class SoftUpdate(TargetNetUpdater):
    """Polyak averaging: `target = eps * target + (1 - eps) * source`. Give `eps`, or `tau = 1 - eps`."""

    def __init__(self, loss_module: LossModule, *, eps: float | None = None, tau: float | None = None) -> None:
        if (eps is None) == (tau is None):
            raise TypeError("SoftUpdate needs either eps or tau.")
        self.eps: float = 1 - tau if tau is not None else eps  # type: ignore[assignment]
        if not 0 <= self.eps <= 1:
            raise ValueError(f"eps and tau must be between 0 and 1, got {eps if tau is None else tau}.")
        self._lane: Lane[Polyak] = Lane()
        super().__init__(loss_module)

    def _plan(self, guard: Guard) -> Polyak:
        targets, sources = (
            [
                guard.tensor(tensor, "a parameter")
                for network in self._networks
                for tensor in network.watched_tensors(guard, target)
            ]
            for target in (True, False)
        )
        if [target.shape for target in targets] != [source.shape for source in sources]:
            raise Unsupported("the targets do not fit the networks")
        return Polyak(targets, sources)

    def _bound(self) -> tuple[Callable[[], None], Guard | None]:
        Guard().stock(self, SoftUpdate)
        polyak = self._lane.get(self._plan)
        return (self.step, None) if polyak is None else (lambda: polyak.step(1 - self.eps, False), self._lane.guard)

    def step(self) -> None:
        if (polyak := self._lane.get(self._plan)) is not None:
            return polyak.step(1 - self.eps)
        with torch.no_grad():
            for target, source in zip(*self._pairs(), strict=True):
                if target.is_floating_point():
                    target.lerp_(source, 1 - self.eps)
                else:
                    target.copy_(source)


class HardUpdate(TargetNetUpdater):
    """Copies the trained networks into the targets at every `value_network_update_interval`-th step."""

    def __init__(self, loss_module: LossModule, *, value_network_update_interval: int = 1000) -> None:
        self.value_network_update_interval = whole_number(
            "value_network_update_interval", value_network_update_interval
        )
        self.counter = 0
        super().__init__(loss_module)

    def step(self) -> None:
        self.counter += 1
        if self.counter >= self.value_network_update_interval:
            self.counter = 0
            self.init_()

    def state_dict(self) -> dict[str, Any]:
        return {"counter": self.counter}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counter = state["counter"]
