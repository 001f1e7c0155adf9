"""Native policies against the general lane."""

import pytest
import torch
from lane_fixtures import Nets, general_lane, using_instructions, using_threads
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

import torchrl
from torchrl.collectors import Collector
from torchrl.envs import (
    Compose,
    ExplorationType,
    GymEnv,
    NativeEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    set_exploration_type,
)
from torchrl.modules import AdditiveGaussianModule, EGreedyModule
from torchrl.ops._extension import native

pytestmark = pytest.mark.lanes

CONTINUOUS = ["tanh_normal", "normal", "free_normal", "free_tanh_normal", "tanh", "tanh_delta", "bare", "tanh+noise"]
DISCRETE = ["one_hot", "q_one_hot", "q_categorical", "q_one_hot+epsilon", "q_categorical+epsilon"]


def make_env(kind, num_envs=None, gym=False):
    name = "Pendulum-v1" if kind in CONTINUOUS else "Acrobot-v1"
    options = {"categorical_action_encoding": "categorical" in kind, "max_episode_steps": 4}
    if gym:
        env = GymEnv(name, **options) if num_envs is None else SerialEnv(num_envs, lambda: GymEnv(name, **options))
    else:
        env = NativeEnv(name, num_envs=num_envs, **options)
    env = TransformedEnv(env, Compose(StepCounter(), RewardSum()))
    env.set_seed(0)
    return env


def make_policy(kind, env):
    nets = Nets(3, 1, (33, 16), nn.ReLU) if kind in CONTINUOUS else Nets(6, 3)
    base, _, explorer = kind.partition("+")
    policy = nets.actor(
        base, **({"return_log_prob": True} if "normal" in kind or kind in ("one_hot", "categorical") else {})
    )
    if explorer == "noise":
        return TensorDictSequential(policy, AdditiveGaussianModule(nets.spec, 2.0, mean=0.1, std=0.7))
    return TensorDictSequential(policy, EGreedyModule(env.action_spec, 0.5)) if explorer else policy


def collect(env, policy, mode=ExplorationType.RANDOM, between=None):
    collector = Collector(env, policy, frames_per_batch=5 * env.batch_size.numel(), exploration_type=mode)
    batches = [collector.next()]
    undo = between and between()
    batches.append(collector.next())
    explanation = torchrl.explain(collector)
    if undo:
        undo()
    return [batch.to_dict() for batch in batches], explanation


def assert_lanes_agree(make, policy, fed_noise, **options):
    fed_noise.rewind()
    fast, explanation = collect(make(), policy, **options)
    fed_noise.rewind()
    with general_lane():
        assert_close(fast, collect(make(), policy, **options)[0], atol=2e-4, rtol=2e-4)
    return explanation


@pytest.mark.parametrize("mode", [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC])
@pytest.mark.parametrize(("num_envs", "gym"), [(None, True), (3, True), (None, False), (83, False)])
@pytest.mark.parametrize("kind", CONTINUOUS + DISCRETE)
def test_batches_match_the_general_lane(kind, num_envs, gym, mode, fed_noise):
    policy = make_policy(kind, make_env(kind, num_envs, gym))
    explanation = assert_lanes_agree(lambda: make_env(kind, num_envs, gym), policy, fed_noise, mode=mode)
    assert explanation.lane == ("native policy" if gym else "native rollout"), explanation


@pytest.mark.parametrize("instructions", native.supported_instruction_sets())
@pytest.mark.parametrize("kind", ["tanh_normal", "one_hot"])
def test_every_instruction_set(kind, instructions, fed_noise):
    with using_instructions(instructions):
        assert_lanes_agree(lambda: make_env(kind, 21), make_policy(kind, None), fed_noise)


def test_torchs_categorical_is_sampled_in_proportion():
    env = make_env("categorical", 4000)
    policy = make_policy("categorical", env)
    policy[0].module[-1].bias.data = torch.tensor([1.0, -1.0, 0.0])
    (batch, _), explanation = collect(env, policy)
    distribution = torch.distributions.Categorical(logits=batch["logits"])
    assert explanation.lane == "native rollout"
    assert_close(batch["action_log_prob"], distribution.log_prob(batch["action"]))
    assert_close(batch["action"].flatten().bincount() / 20_000, distribution.probs.mean((0, 1)), atol=0.012, rtol=0)


def test_results_do_not_depend_on_the_thread_count(fed_noise):
    policy, results = make_policy("tanh_normal", None), []
    for threads in (1, 3):
        fed_noise.rewind()
        with using_threads(threads):
            results.append(collect(make_env("tanh_normal", 1026), policy)[0])
    assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("change", ["weights", "epsilon", "new parameter", "hook"])
def test_a_change_between_batches_is_followed(change, fed_noise):
    kind = "q_one_hot+epsilon"
    policy = make_policy(kind, make_env(kind, 2))
    layer, greedy = policy[0][0].module[0], policy[1]

    def apply():
        if change == "hook":
            return layer.register_forward_hook(lambda module, inputs, output: -output).remove
        if change == "new parameter":
            old, layer.weight = layer.weight, nn.Parameter(-layer.weight.data)
            return lambda: setattr(layer, "weight", old)
        tensor = layer.weight.data if change == "weights" else greedy.eps
        tensor.neg_()
        return tensor.neg_

    explanation = assert_lanes_agree(lambda: make_env(kind, 2), policy, fed_noise, between=apply)
    assert explanation.lane == ("in-place stepping" if change == "hook" else "native rollout")


def test_a_rollout_tracks_gradients_unless_they_are_off():
    env = make_env("bare")
    policy = make_policy("bare", env)
    assert env.rollout(3, policy)["action"].requires_grad
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        assert env.rollout(100, policy).batch_size == (4,)


def test_a_plain_module_and_a_trunk_are_native(fed_noise):
    trunk = TensorDictModule(nn.Sequential(nn.Linear(3, 7), nn.ELU()), ["observation"], ["hidden"])
    for policy in (
        nn.Linear(3, 1),
        TensorDictSequential(trunk, TensorDictModule(nn.Linear(7, 1), ["hidden"], ["action"])),
    ):
        assert assert_lanes_agree(lambda: make_env("bare", 2), policy, fed_noise).lane == "native rollout"


def test_an_action_that_does_not_fit_the_env_is_an_error():
    with pytest.raises(ValueError, match="does not fit"):
        collect(make_env("q_one_hot"), make_policy("q_categorical", None))


@pytest.mark.parametrize("gym", [False, True])
def test_a_nan_network_is_an_error_not_action_0(gym):
    policy = make_policy("q_one_hot", None)
    policy[0].module[0].weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaN"):
        collect(make_env("q_one_hot", gym=gym), policy)
