"""Yardsticks that are not whole libraries: `torch.mm`, Gymnasium's vector env and cpprb's buffers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from workloads import Work

_WIDTHS = {"observation": 17, "action": 6, "next_observation": 17, "reward": 1, "done": 1, "terminated": 1}


def matmul(size: int, flops: float) -> Iterator[Work]:
    """One unit is `flops` of arithmetic, at the rate of a square product of this size."""
    import torch

    left, right, product = torch.randn(3, size, size).unbind()
    yield Work(lambda: torch.mm(left, right, out=product), 2 * size**3 / flops)


def vector_cartpole(num_envs: int, steps: int) -> Iterator[Work]:
    """Gymnasium's NumPy CartPole. It only steps: unlike a rollout, it is not asked to keep anything."""
    import gymnasium

    env = gymnasium.make_vec("CartPole-v1", num_envs, vectorization_mode="vector_entry_point")
    env.reset(seed=0)
    generator = np.random.default_rng(0)

    def rollout() -> None:
        for actions in generator.integers(2, size=(steps, num_envs)):
            env.step(actions)

    yield Work(rollout, steps * num_envs)
    env.close()


def _transitions(rows: int) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    columns = {key: generator.random((rows, width), np.float32) for key, width in _WIDTHS.items()}
    return columns | {key: columns[key] < 0.01 for key in ("done", "terminated")}


def _filled_cpprb(kind: str, rows: int, **keywords: float) -> Any:
    import cpprb

    chunk = _transitions(rows // 10)
    layout = {key: {"shape": column.shape[1], "dtype": column.dtype} for key, column in chunk.items()}
    buffer = getattr(cpprb, kind)(rows, layout, **keywords)
    for _ in range(10):
        buffer.add(**chunk)
    return buffer


def replay_sample(rows: int) -> Iterator[Work]:
    buffer = _filled_cpprb("ReplayBuffer", rows)
    yield Work(lambda: buffer.sample(256))


def replay_extend(rows: int) -> Iterator[Work]:
    buffer, row = _filled_cpprb("ReplayBuffer", rows), _transitions(1)
    yield Work(lambda: buffer.add(**row))


def replay_prioritized(rows: int) -> Iterator[Work]:
    buffer = _filled_cpprb("PrioritizedReplayBuffer", rows, alpha=0.7)
    errors = np.random.default_rng(0).random(256, np.float32) + 0.5
    yield Work(lambda: buffer.update_priorities(buffer.sample(256, beta=0.5)["indexes"], errors))
