"""What only this library has: `Learner`, native envs and the recipes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential

import torchrl
from torchrl import algorithms, envs
from torchrl.data import Bounded, OneHot
from torchrl.modules import QValueActor, TanhModule, ValueOperator
from torchrl.objectives import ClipPPOLoss, DDPGLoss, DQNLoss, SACLoss, SoftUpdate, TD3Loss
from torchrl.trainers import Learner, OptimizerStep
from workloads import Result, Work
from workloads.unchanged import batches, gaussian_actor, mlp, q_critic, rollouts, transitions


class _Networks:
    """Makes networks of one shape."""

    def __init__(self, observations: int, actions: int, hidden: Sequence[int], activation: str) -> None:
        self.observations, self.actions, self.layers = observations, actions, (hidden, activation)
        self.spec = Bounded(-1.0, 1.0, (actions,))

    def plain(self, outputs: int) -> torch.nn.Module:
        return mlp(self.observations, outputs, *self.layers)

    def critic(self) -> ValueOperator:
        return q_critic(self.observations, self.actions, *self.layers)

    def deterministic_actor(self) -> TensorDictSequential:
        network = TensorDictModule(self.plain(self.actions), ["observation"], ["param"])
        return TensorDictSequential(network, TanhModule(["param"], ["action"], spec=self.spec))


def _adam(parameters: Iterable[torch.Tensor], *terms: str, every: int = 1) -> OptimizerStep:
    return OptimizerStep(torch.optim.Adam(parameters, lr=3e-4), terms or None, every=every)


def _dqn(networks: _Networks, data: TensorDict) -> Learner:
    choices = max(2, networks.actions)
    data["action"] = OneHot(choices).rand(data.shape)
    loss = DQNLoss(QValueActor(networks.plain(choices), in_keys=["observation"], spec=OneHot(choices)))
    return Learner(loss, _adam(loss.parameters()), SoftUpdate(loss, tau=0.005))


def _ddpg(networks: _Networks, data: TensorDict) -> Learner:
    actor, critic = networks.deterministic_actor(), networks.critic()
    loss = DDPGLoss(actor, critic, delay_actor=True)
    steps = [_adam(critic.parameters(), "loss_value"), _adam(actor.parameters(), "loss_actor")]
    return Learner(loss, steps, SoftUpdate(loss, tau=0.005))


def _td3(networks: _Networks, data: TensorDict) -> Learner:
    actor = networks.deterministic_actor()
    loss = TD3Loss(actor, networks.critic(), action_spec=networks.spec)
    critics = loss.qvalue_network_params.parameters()
    steps = [_adam(critics, "loss_qvalue"), _adam(actor.parameters(), "loss_actor", every=2)]
    return Learner(loss, steps, SoftUpdate(loss, tau=0.005), target_every=2)


def _sac(networks: _Networks, data: TensorDict) -> Learner:
    loss = SACLoss(gaussian_actor(networks.observations, networks.spec, *networks.layers), networks.critic())
    return Learner(loss, _adam(loss.parameters()), SoftUpdate(loss, tau=0.005))


def _ppo(networks: _Networks, data: TensorDict) -> Learner:
    actor = gaussian_actor(networks.observations, networks.spec, *networks.layers, return_log_prob=True)
    with torch.no_grad():
        data[actor.log_prob_key] = actor.get_dist(data.copy()).log_prob(data["action"])
    data["advantage"], data["value_target"] = torch.randn(2, *data.shape, 1).unbind()
    loss = ClipPPOLoss(actor, ValueOperator(networks.plain(1)))
    return Learner(loss, _adam(loss.parameters()))


# Each builds a learner, and adds to the data what its loss reads.
_LEARNERS = {"DQN": _dqn, "DDPG": _ddpg, "TD3": _td3, "SAC": _sac, "PPO": _ppo}


def update(
    loss: str, observations: int, actions: int, hidden: Sequence[int], activation: str, batch: int
) -> Iterator[Work]:
    data = transitions(16 * batch, observations, actions)
    learner = _LEARNERS[loss](_Networks(observations, actions, hidden, activation), data)
    minibatches = itertools.cycle([part.clone() for part in data.split(batch)])

    def one_period() -> None:  # TD3's updates are of two kinds
        for _ in range(learner.target_every):
            learner.update(next(minibatches))

    yield Work(one_period, learner.target_every, learner)


def native_rollout(env: str, num_envs: int, steps: int) -> Iterator[Work]:
    return rollouts(envs.NativeEnv(env, num_envs=num_envs), steps)


def collect(env: str, num_envs: int, steps: int, hidden: Sequence[int], activation: str) -> Iterator[Work]:
    made: envs.EnvBase
    if env.startswith("native/"):
        made = envs.NativeEnv(env.removeprefix("native/"), num_envs=num_envs)
    else:
        made = envs.GymEnv(env) if num_envs == 1 else envs.SerialEnv(num_envs, lambda: envs.GymEnv(env))
    spec = made.observation_spec["observation"]
    if spec.dtype is torch.float64:
        made = envs.TransformedEnv(made, envs.DoubleToFloat())
    policy = gaussian_actor(spec.shape[-1], made.action_spec_unbatched, hidden, activation)
    return batches(made, policy, num_envs * steps)


def train(seed: int, algorithm: str, overrides: Sequence[str], evaluate: bool = True) -> Result:
    with closing(algorithms.build(algorithms.configure(algorithm, [*overrides, f"seed={seed}"]))) as run:
        for _ in run:
            pass
        result = {"seconds": run.train_seconds, "frames": run.frames, "note": torchrl.explain(run).lane}
        return result | ({"return": run.evaluate()["eval_return"]} if evaluate else {})
