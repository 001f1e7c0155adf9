"""Unusual settings and late changes, which a fast lane must either follow or leave to the general lane."""

import copy

import pytest
import torch
from lane_fixtures import Nets, general_lane
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn, optim
from torch.testing import assert_close

import torchrl
from torchrl.data import Bounded
from torchrl.envs import NativeEnv
from torchrl.modules import Actor, AdditiveGaussianModule, EGreedyModule, QValueActor, RandomPolicy, ValueOperator
from torchrl.objectives import ClipPPOLoss, DDPGLoss
from torchrl.trainers import Learner

pytestmark = pytest.mark.lanes
KINDS = {"dqn": "q_one_hot", "ddpg": "tanh", "td3": "tanh_delta", "sac": "tanh_normal", "ppo": "tanh_normal"}


def linears(module):
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


def distribution_kwargs(loss):
    return loss.actor_network[-1].distribution_kwargs


def list_bounds(loss):
    distribution_kwargs(loss).update(low=[-2.0] * 3, high=[2.0] * 3)


def add_actions(loss):
    loss.value_network[-1]._n = None
    last = linears(loss.value_network)[-1]
    last.weight.data, last.bias.data = last.weight.data.repeat(2, 1), last.bias.data.repeat(2)


def learn_entropy_coeff(loss):
    loss.entropy_coeff = nn.Parameter(torch.tensor(0.1))


def nothing(loss):
    pass


@pytest.mark.parametrize(
    ("name", "prepare", "change"),
    [
        ("ppo", nothing, lambda loss: setattr(loss, "logged_keys", ("ESS", "explained_variance"))),
        ("ddpg", nothing, lambda loss: setattr(loss, "logged_keys", ("pred_value_max",))),
        ("ppo", learn_entropy_coeff, nothing),
        ("ppo", nothing, lambda loss: setattr(loss, "clip_epsilon", torch.linspace(0, 0.3, 37))),
        ("ppo", list_bounds, lambda loss: distribution_kwargs(loss)["high"].__setitem__(0, 5.0)),
        ("td3", nothing, lambda loss: loss.max_action.data.fill_(0.1)),
        ("sac", nothing, lambda loss: setattr(loss, "fixed_alpha", True)),
        ("sac", nothing, lambda loss: setattr(linears(loss.actor_network)[0], "bias", None)),
    ],
)
def test_updates_match_the_general_lane(name, prepare, change, fed_noise):
    nets = Nets()
    loss = nets.loss(name, KINDS[name])
    prepare(loss)
    losses = loss, copy.deepcopy(loss)
    fast, general = (Learner(loss, optim.Adam(loss.parameters(), 1e-3)) for loss in losses)
    for is_changed in (False, True):
        for loss in losses if is_changed else ():
            change(loss)
        batch, position = nets.batch(KINDS[name]), fed_noise.position()
        metrics = fast.update(batch.clone())
        fed_noise.rewind(position)
        with general_lane():
            assert metrics == pytest.approx(general.update(batch.clone()), rel=1e-4, abs=1e-5)
    assert_close(*(loss.state_dict() for loss in losses), atol=1e-5, rtol=1e-3)


def test_a_last_layer_resized_through_data_is_left_to_the_general_lane():
    nets = Nets()
    loss = nets.loss("dqn", "q_categorical", delay_value=False)
    add_actions(loss)
    learner, batch = Learner(loss, optim.Adam(loss.parameters())), nets.batch("q_categorical")
    with general_lane():
        expected = loss(batch)["loss"].item()
    assert learner.update(batch)["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["ddpg", "ppo"])
def test_an_ensemble_is_not_fused_into_a_loss_that_takes_one_critic(name):
    nets = Nets()
    if name == "ddpg":
        loss = DDPGLoss(nets.actor("tanh"), [nets.critic(), nets.critic()])
    else:
        loss = ClipPPOLoss(nets.actor("normal"), [ValueOperator(nets.mlp(1)) for _ in range(2)])
    assert torchrl.explain(Learner(loss, optim.Adam(loss.parameters()))).lane != "fused update"


def greedy(env):
    actor = QValueActor(nn.Linear(4, 2), spec=env.action_spec)
    return TensorDictSequential(actor, EGreedyModule(env.action_spec, 0.5))


def noisy(env):
    return TensorDictSequential(Actor(nn.Linear(3, 1)), AdditiveGaussianModule(env.action_spec))


def two_blocks(env):
    return TensorDictSequential(TensorDictModule(nn.Linear(3, 4), ["observation"], ["x"]), Actor(nn.Linear(4, 1), "x"))


@torch.no_grad()
def rollout_after(change, name, make_policy):
    """Five steps of four envs. The lane was in use when `change` came."""
    env = NativeEnv(name, num_envs=4)
    policy = make_policy(env)
    assert torchrl.explain(env).lane == "native rollout"
    env.rollout(2, policy)
    change(policy)
    return env.rollout(5, policy), policy


def test_each_env_may_have_its_own_epsilon():
    data, _ = rollout_after(
        lambda policy: setattr(policy[-1], "eps", torch.tensor([0.0, 0, 1, 1])), "CartPole-v1", greedy
    )
    chosen = data["action"] if data["action"].ndim == 2 else data["action"].argmax(-1)
    is_greedy = chosen == data["action_value"].argmax(-1)
    assert is_greedy[:2].all()
    assert not is_greedy[2:].all()


def test_each_env_may_have_its_own_sigma():
    sigma = torch.tensor([[0.0], [0], [1], [1]])
    data, policy = rollout_after(lambda policy: setattr(policy[-1], "sigma", sigma), "Pendulum-v1", noisy)
    distance = (data["action"] - policy[0].module(data["observation"]).clamp(-2, 2)).abs()
    assert distance[:2].max() < 1e-5 < distance[2:].max()


def test_an_explorer_follows_its_new_spec():
    data, _ = rollout_after(
        lambda policy: policy[-1].spec.__setitem__("action", Bounded(-0.01, 0.01, (4, 1))), "Pendulum-v1", noisy
    )
    assert data["action"].abs().max() <= 0.01


def test_a_random_policy_follows_a_new_mask():
    def forbid_the_first(policy):
        policy.action_spec.update_mask(torch.tensor([False, True]).expand(4, 2))

    data, _ = rollout_after(forbid_the_first, "CartPole-v1", lambda env: RandomPolicy(env.action_spec))
    assert (data["action"] if data["action"].ndim == 2 else data["action"].argmax(-1)).all()


def test_a_layer_widened_through_data_is_recorded_whole():
    def widen(policy):
        first, last = linears(policy)
        first.weight.data, first.bias.data, last.weight.data = torch.randn(6, 3), torch.randn(6), torch.randn(1, 6)

    data, policy = rollout_after(widen, "Pendulum-v1", two_blocks)
    assert_close(data["x"], policy[0].module(data["observation"]))
