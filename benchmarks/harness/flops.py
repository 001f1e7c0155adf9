"""The arithmetic that an update cannot avoid: its matrix products, at two FLOPs for each multiply-add."""

from collections.abc import Sequence
from itertools import pairwise


def forward(sizes: Sequence[int]) -> int:
    """One row through an MLP with these layer sizes. A backward pass to its inputs alone costs the same."""
    return sum(2 * inputs * outputs for inputs, outputs in pairwise(sizes))


def training(sizes: Sequence[int]) -> int:
    """Forward, the weights' gradients, and the gradients of every layer's input but the first."""
    return 2 * forward(sizes) + forward(sizes[1:])


def sac_update(observations: int, actions: int, hidden: Sequence[int], batch: int) -> int:
    actor, critic = [observations, *hidden, 2 * actions], [observations + actions, *hidden, 1]
    target = forward(actor) + 2 * forward(critic)
    actor_loss = training(actor) + 2 * 2 * forward(critic)  # through both critics and back
    return batch * (target + 2 * training(critic) + actor_loss)


def ppo_run(observations: int, actions: int, hidden: Sequence[int], frames: int, epochs: int) -> int:
    actor, critic = [observations, *hidden, actions], [observations, *hidden, 1]
    collection = forward(actor) + 2 * forward(critic)  # the values of each observation and of the next
    return frames * (collection + epochs * (training(actor) + training(critic)))
