"""Policies, losses and batches as users build them, for the tests that compare a fast lane with the general one."""

import contextlib
import os
from unittest import mock

import torch
from tensordict import TensorDict
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule, TensorDictSequential
from torch import nn

from torchrl.data import Bounded, Categorical, OneHot
from torchrl.modules import (
    MLP,
    Actor,
    IndependentNormal,
    NormalParamExtractor,
    OneHotCategorical,
    ProbabilisticActor,
    QValueActor,
    TanhDelta,
    TanhModule,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import ClipPPOLoss, DDPGLoss, DQNLoss, SACLoss, TD3Loss
from torchrl.ops._extension import native


def general_lane():
    return mock.patch.dict(os.environ, TORCHRL_FAST="0")


@contextlib.contextmanager
def using_instructions(name):
    before = native.instruction_set()
    native.use_instruction_set(name)
    try:
        yield
    finally:
        native.use_instruction_set(before)


@contextlib.contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Nets:
    """Makes networks of one size."""

    def __init__(self, observations=5, actions=3, hidden=(16, 11), activation=nn.Tanh):
        self.observations, self.actions, self.hidden, self.activation = observations, actions, hidden, activation
        self.spec = Bounded(-torch.linspace(1, 2, actions), torch.linspace(2, 1.5, actions))
        self.bounds = {"low": self.spec.low, "high": self.spec.high}

    def mlp(self, outputs, more_inputs=0):
        return MLP(self.observations + more_inputs, outputs, num_cells=self.hidden, activation_class=self.activation)

    def actor(self, kind, **options):
        n, read = self.actions, ["observation"]
        if kind in ("tanh_normal", "normal", "free_normal", "free_tanh_normal"):
            if kind.startswith("free"):
                network = nn.Sequential(self.mlp(n), AddStateIndependentNormalScale(n, init_value=-0.3))
            else:
                network = nn.Sequential(self.mlp(2 * n), NormalParamExtractor())
            family = {"distribution_class": IndependentNormal}
            if "tanh" in kind:
                family = {"distribution_class": TanhNormal, "distribution_kwargs": self.bounds}
            keys = ["loc", "scale"]
            return ProbabilisticActor(TensorDictModule(network, read, keys), keys, **family, **options)
        if kind in ("one_hot", "categorical"):
            family = OneHotCategorical if kind == "one_hot" else torch.distributions.Categorical
            network = TensorDictModule(self.mlp(n), read, ["logits"])
            return ProbabilisticActor(network, ["logits"], distribution_class=family, **options)
        if kind in ("q_one_hot", "q_categorical"):
            return QValueActor(
                self.mlp(n), spec=OneHot(n, dtype=torch.int64) if kind == "q_one_hot" else Categorical(n)
            )
        if kind == "bare":
            return Actor(nn.Sequential(self.mlp(n), nn.Tanh()))
        network = TensorDictModule(self.mlp(n), read, ["param"])
        if kind == "tanh_delta":
            return ProbabilisticActor(network, ["param"], distribution_class=TanhDelta, distribution_kwargs=self.bounds)
        assert kind == "tanh"
        return TensorDictSequential(network, TanhModule(["param"], ["action"], spec=self.spec))

    def critic(self):
        return ValueOperator(self.mlp(1, self.actions), ["observation", "action"])

    def loss(self, name, kind, **options):
        if name == "dqn":
            return DQNLoss(self.actor(kind), **options)
        if name == "ppo":
            return ClipPPOLoss(self.actor(kind, return_log_prob=True), ValueOperator(self.mlp(1)), **options)
        if name == "td3":
            return TD3Loss(self.actor(kind), self.critic(), action_spec=self.spec, **options)
        return {"ddpg": DDPGLoss, "sac": SACLoss}[name](self.actor(kind), self.critic(), **options)

    def batch(self, kind, shape=(37,), weighted=False, n_step=False):
        shape, n = tuple(shape), self.actions
        action = self.spec.rand(shape) * 0.9
        if "one_hot" in kind or "categorical" in kind:
            action = (OneHot(n, dtype=torch.int64) if "one_hot" in kind else Categorical(n)).rand(shape)
        terminated = torch.rand(*shape, 1) < 0.2
        after = {"observation": torch.randn(*shape, self.observations), "reward": torch.randn(*shape, 1)}
        after |= {"terminated": terminated, "done": terminated | (torch.rand(*shape, 1) < 0.1)}
        entries = {"observation": torch.randn(*shape, self.observations), "action": action, "next": after}
        entries |= {key: torch.randn(*shape, 1) for key in ("advantage", "value_target", "state_value")}
        entries["action_log_prob"] = -(n**0.5) + 0.3 * torch.randn(shape)
        if weighted:
            entries["priority_weight"] = torch.rand(shape) + 0.1
        if n_step:
            entries["steps_to_next_obs"] = torch.randint(1, 4, shape)
        return TensorDict(entries, shape)


LOSSES = [
    ("dqn", "q_one_hot", {}),
    ("dqn", "q_categorical", {"double_dqn": True, "loss_function": "smooth_l1"}),
    ("ddpg", "tanh", {"delay_actor": True}),
    ("ddpg", "bare", {"loss_function": "l1", "reduction": "sum"}),
    ("td3", "tanh_delta", {"num_qvalue_nets": 3, "policy_noise": 0.7}),
    ("sac", "tanh_normal", {}),
    ("sac", "free_normal", {"fixed_alpha": True, "alpha_init": 0.2, "loss_function": "l2"}),
    ("sac", "free_tanh_normal", {"min_alpha": 0.97, "num_qvalue_nets": 1, "target_entropy": -9.0}),
    ("ppo", "one_hot", {"normalize_advantage": True}),
    ("ppo", "categorical", {"clip_value": 0.5, "entropy_coeff": 0.1}),
    ("ppo", "free_normal", {"critic_coeff": 0.5, "loss_critic_type": "l2"}),
    ("ppo", "normal", {"entropy_bonus": False}),
    ("ppo", "tanh_normal", {"entropy_coeff": 0.2}),
]
