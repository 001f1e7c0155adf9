"""Small envs whose every value can be worked out by hand."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, GymWrapper, SerialEnv


class CountingEnv(EnvBase):
    """Observes its step number and pays 1 a step. It returns the same tensors each time, as many simulators do."""

    def __init__(self, length=3, **options):
        super().__init__(**options)
        self.length, self.count = length, torch.zeros(1)
        self.observation_spec = Composite(observation=Unbounded(1))
        self.action_spec = Bounded(-1, 1, (1,))

    def _set_seed(self, seed):
        self.seed = seed

    def _reset(self, tensordict, **kwargs):
        return TensorDict(observation=self.count.zero_())

    def _step(self, tensordict):
        return TensorDict(observation=self.count.add_(1), reward=torch.ones(1), done=self.count >= self.length)


class CountingGym(gymnasium.Env):
    """The same in Gymnasium, paying the action. It reuses its observation array."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=3):
        self.length, self.count = length, np.zeros(1, np.float32)

    def reset(self, seed=None, options=None):
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, float(action[0]), bool(self.count[0] >= self.length), False, {}


def counting(kind, length=3):
    """`kind` is "own" or "gym"."""
    return CountingEnv(length) if kind == "own" else GymWrapper(CountingGym(length))


def counting_batch(kind, *lengths):
    return SerialEnv(len(lengths), counting, create_env_kwargs=[{"kind": kind, "length": n} for n in lengths])


class Drift(EnvBase):
    """Stateless and differentiable: the position moves by the action, and the reward is the new position."""

    batch_locked = False

    def __init__(self):
        super().__init__()
        self.observation_spec = self.state_spec = Composite(position=Unbounded(1))
        self.action_spec = Bounded(-1, 1, (1,))

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict, **kwargs):
        shape = () if tensordict is None else tensordict.shape
        return TensorDict({"position": torch.zeros(*shape, 1)}, shape)

    def _step(self, tensordict):
        position = tensordict["position"] + tensordict["action"]
        done = torch.zeros_like(position, dtype=torch.bool)
        return TensorDict({"position": position, "reward": position, "done": done}, tensordict.shape)


class Team(EnvBase):
    """A batch of envs with three agents each. `done_key` says where the flags are."""

    def __init__(self, lengths=(2, 5), done_key=("done",)):
        super().__init__(batch_size=[envs := len(lengths)])
        self.lengths, self.count, self.flag = torch.tensor(lengths), torch.zeros(envs), done_key

        def agents(**specs):
            return Composite(agents=Composite(specs, shape=(envs, 3)), shape=(envs,))

        self.observation_spec = agents(observation=Unbounded((envs, 3, 2)))
        self.action_spec = agents(action=Categorical(4, (envs, 3)))
        self.reward_spec = agents(reward=Unbounded((envs, 3, 1)))
        if len(done_key) == 2:
            self.done_spec = agents(done=Categorical(2, (envs, 3, 1), dtype=torch.bool))

    def _set_seed(self, seed):
        pass

    def _observed(self):
        agents = TensorDict({"observation": self.count[:, None, None].expand(-1, 3, 2)}, (len(self.count), 3))
        return TensorDict({"agents": agents}, self.batch_size)

    def _reset(self, tensordict, **kwargs):
        mask = None if tensordict is None else tensordict.get((*self.flag[:-1], "_reset"), None)
        self.count[slice(None) if mask is None else mask.flatten(1).any(1)] = 0
        return self._observed()

    def _step(self, tensordict):
        self.count += 1
        done = (self.count >= self.lengths)[:, None]
        data = self._observed().set(self.flag, done if len(self.flag) == 1 else done[:, None].expand(-1, 3, 1))
        return data.set(("agents", "reward"), tensordict["agents", "action"][..., None])


def constant(value):
    def policy(tensordict):
        return tensordict.set("action", torch.full((*tensordict.shape, 1), float(value)))

    return policy


def column(batch, *key):
    """An entry of shape `[..., 1]` as nested lists, without that last dimension."""
    return batch[key].squeeze(-1).tolist()


def assert_same(first, second):
    assert (first.batch_size, first.names, first.device) == (second.batch_size, second.names, second.device)
    assert set(first.keys(True, True)) == set(second.keys(True, True))
    for key, value in first.items(True, True):
        torch.testing.assert_close(value, second[key], msg=lambda text, key=key: f"{key}: {text}")
