"""Ordinary TorchRL code. This one file runs on both libraries, and never asks which it has."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

from torchrl.collectors import Collector
from torchrl.data import (
    Bounded,
    Composite,
    LazyMemmapStorage,
    LazyTensorStorage,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
    Unbounded,
)
from torchrl.envs import (
    Compose,
    EnvBase,
    GymEnv,
    ObservationNorm,
    RewardScaling,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from torchrl.objectives.value import functional
from workloads import Work


class Drift(EnvBase):
    """A point on a line, which is paid for staying near the origin."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded((1,)))
        self.action_spec = Bounded(-1.0, 1.0, (1,))
        self.reward_spec = Unbounded((1,))

    def _reset(self, tensordict: TensorDict | None, **kwargs: object) -> TensorDict:
        return TensorDict(observation=torch.zeros(1))

    def _step(self, tensordict: TensorDict) -> TensorDict:
        position = tensordict["observation"] + tensordict["action"]
        distance = position.abs()
        return TensorDict(observation=position, reward=-distance, done=distance > 10)

    def _set_seed(self, seed: int | None) -> None:
        """There is no randomness to seed."""


def mlp(inputs: int, outputs: int, hidden: Sequence[int], activation: str) -> MLP:
    return MLP(inputs, outputs, num_cells=list(hidden), activation_class=getattr(nn, activation))


def gaussian_actor(
    observations: int, spec: Bounded, hidden: Sequence[int] = (64, 64), activation: str = "ReLU", **keywords: bool
) -> ProbabilisticActor:
    network = nn.Sequential(mlp(observations, 2 * spec.shape[-1], hidden, activation), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, in_keys=["observation"], out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        **keywords,
    )


def q_critic(observations: int, actions: int, hidden: Sequence[int], activation: str) -> ValueOperator:
    return ValueOperator(mlp(observations + actions, 1, hidden, activation), in_keys=["observation", "action"])


def transitions(rows: int, observations: int, actions: int) -> TensorDict:
    done = torch.rand(rows, 1) < 0.01
    after = {"observation": torch.randn(rows, observations), "reward": torch.randn(rows, 1)}
    return TensorDict(
        observation=torch.randn(rows, observations),
        action=torch.rand(rows, actions) * 1.8 - 0.9,
        next={**after, "done": done, "terminated": done.clone()},
        batch_size=[rows],
    )


def rollouts(env: EnvBase, steps: int) -> Iterator[Work]:
    env.set_seed(0)
    yield Work(lambda: env.rollout(steps, break_when_any_done=False), steps * env.batch_size.numel(), env)
    env.close()


def batches(env: EnvBase, policy: nn.Module, frames: int) -> Iterator[Work]:
    env.set_seed(0)
    collector = Collector(env, policy, frames_per_batch=frames, total_frames=-1)
    yield Work(iter(collector).__next__, frames, collector)
    collector.shutdown()


def gym_rollout(env: str, steps: int) -> Iterator[Work]:
    return rollouts(GymEnv(env), steps)


def transformed_rollout(steps: int) -> Iterator[Work]:
    transforms = Compose(
        ObservationNorm(loc=0.5, scale=2.0, in_keys=["observation"]),
        RewardScaling(loc=0.0, scale=0.1),
        StepCounter(),
        RewardSum(),
    )
    return rollouts(TransformedEnv(GymEnv("Pendulum-v1"), transforms), steps)


def serial_rollout(steps: int) -> Iterator[Work]:
    return rollouts(SerialEnv(8, lambda: GymEnv("Pendulum-v1")), steps)


def own_env_rollout(steps: int) -> Iterator[Work]:
    return rollouts(Drift(), steps)


def collect(frames: int) -> Iterator[Work]:
    env = GymEnv("Pendulum-v1")
    return batches(env, gaussian_actor(3, env.action_spec), frames)


def gae(function: str) -> Iterator[Work]:
    value, next_value, reward = torch.randn(3, 32, 512, 1).unbind()
    done = torch.rand(32, 512, 1) < 0.01
    terminated, estimate = done.clone(), getattr(functional, function)
    yield Work(lambda: estimate(0.99, 0.95, value, next_value, reward, done, terminated))


def _filled(buffer: TensorDictReplayBuffer, rows: int) -> TensorDictReplayBuffer:
    chunk = transitions(rows // 10, 17, 6)
    for _ in range(10):
        buffer.extend(chunk.clone())
    return buffer


def replay_sample(rows: int) -> Iterator[Work]:
    with tempfile.TemporaryDirectory() as folder:
        storage = LazyMemmapStorage(rows, scratch_dir=folder)
        yield Work(_filled(TensorDictReplayBuffer(storage=storage, batch_size=256), rows).sample)


def replay_extend(rows: int) -> Iterator[Work]:
    buffer = _filled(TensorDictReplayBuffer(storage=LazyTensorStorage(rows), batch_size=256), rows)
    row = transitions(1, 17, 6)
    yield Work(lambda: buffer.extend(row))


def replay_prioritized(rows: int) -> Iterator[Work]:
    buffer = TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=0.5, storage=LazyTensorStorage(rows), batch_size=256)
    _filled(buffer, rows)
    errors = torch.rand(256) + 0.5

    def sample_and_update() -> None:
        batch = buffer.sample()
        batch["td_error"] = errors
        buffer.update_tensordict_priority(batch)

    yield Work(sample_and_update)


def _own_sac(
    observations: int, spec: Bounded, hidden: Sequence[int], activation: str
) -> tuple[ProbabilisticActor, Callable[[TensorDict], None]]:
    actor = gaussian_actor(observations, spec, hidden, activation)
    loss = SACLoss(actor, q_critic(observations, spec.shape[-1], hidden, activation), num_qvalue_nets=2)
    loss.make_value_estimator(gamma=0.99)
    optimizer, targets = torch.optim.Adam(loss.parameters(), lr=3e-4), SoftUpdate(loss, tau=0.005)

    def step(batch: TensorDict) -> None:
        terms = loss(batch)
        (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        targets.step()

    return actor, step


def sac_step(observations: int, actions: int, hidden: Sequence[int], activation: str, batch: int) -> Iterator[Work]:
    _, step = _own_sac(observations, Bounded(-1.0, 1.0, (actions,)), hidden, activation)
    data = itertools.cycle([transitions(batch, observations, actions) for _ in range(16)])
    yield Work(lambda: step(next(data)))


def sac_loop() -> Iterator[Work]:
    env = GymEnv("Pendulum-v1")
    env.set_seed(0)
    actor, step = _own_sac(3, env.action_spec, (64, 64), "ReLU")
    collector = Collector(env, actor, frames_per_batch=1, total_frames=-1)
    buffer, frames = TensorDictReplayBuffer(storage=LazyTensorStorage(100_000), batch_size=100), iter(collector)
    for _ in range(100):
        buffer.extend(next(frames))

    def one_frame() -> None:
        buffer.extend(next(frames))
        step(buffer.sample())

    yield Work(one_frame)
    collector.shutdown()
