import pytest
import torch
from env_fixtures import CountingEnv, CountingGym, assert_same, column, constant, counting
from torch import nn

import torchrl
from torchrl.collectors import Collector
from torchrl.envs import (
    Compose,
    GymEnv,
    GymWrapper,
    InitTracker,
    NativeEnv,
    ObservationNorm,
    RewardScaling,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from torchrl.envs._in_place import NativeRollout, Stepper

pytestmark = pytest.mark.lanes


def dressed(env):
    norm = ObservationNorm(0.5, 2.0, in_keys=["observation"])
    return TransformedEnv(env, Compose(norm, RewardScaling(1.0, 0.5), StepCounter(7), RewardSum(), InitTracker()))


ENVS = {
    "pendulum": lambda: GymEnv("Pendulum-v1", max_episode_steps=6),
    "on a device": lambda: GymEnv("CartPole-v1", device="cpu", categorical_action_encoding=True),
    "frame skip": lambda: GymEnv("CartPole-v1", frame_skip=2),
    "discrete": lambda: GymEnv("Blackjack-v1"),
    "transformed": lambda: dressed(GymEnv("CartPole-v1")),
    "transformed batch": lambda: dressed(SerialEnv(3, lambda: GymEnv("CartPole-v1", frame_skip=2))),
    "batch of transformed": lambda: SerialEnv(3, lambda: dressed(GymEnv("CartPole-v1", frame_skip=2))),
    "native": lambda: dressed(NativeEnv("CartPole-v1", num_envs=3)),
    "batch of batches": lambda: SerialEnv(2, lambda: SerialEnv(2, lambda: GymEnv("CartPole-v1", frame_skip=2))),
}
USES = {
    "until done": lambda env: [env.rollout(300)],
    "with resets": lambda env: [env.rollout(25, break_when_any_done=False)],
    "single steps": lambda env: [env.rollout(25, env.rand_action, break_when_any_done=False)],
    "collector": lambda env: list(Collector(env, frames_per_batch=9 * env.numel(), total_frames=27 * env.numel())),
}


@pytest.fixture
def fast_calls(monkeypatch):
    """One entry for each step or rollout that a fast lane made."""
    calls = []

    def counted(method):
        def call(*args):
            result = method(*args)
            calls.extend([] if result is None else [method.__name__])
            return result

        return call

    for owner, name in ((Stepper, "step"), (NativeRollout, "_batch")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    return calls


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ENVS)
def test_it_equals_the_general_lane(name, use, fed_noise, fast_calls, monkeypatch):
    results = []
    for fast in ("1", "0"):
        monkeypatch.setenv("TORCHRL_FAST", fast)
        fed_noise.rewind()
        fast_calls.clear()
        env = ENVS[name]()
        env.set_seed(1)
        results.append(USES[use](env))
        assert bool(fast_calls) == (fast == "1")
    for fast, general in zip(*results, strict=True):
        assert_same(fast, general)


def patch_transform(env):
    env.transform[0]._apply_transform = lambda observation: observation * 10


def patch_base(env):
    step = env.base_env._step
    env.base_env._step = lambda data: step(data).set("reward", torch.tensor([9.0]))


def override(env):
    class Tenfold(ObservationNorm):
        def _apply_transform(self, observation):
            return observation * 10

    env.insert_transform(0, Tenfold(0.0, 1.0, in_keys=["observation"]))


def check_types(env):
    env.base_env.run_type_checks = True


# Each change, and whether the lane survives it.
CHANGES = {
    "hook": (lambda env: env.transform[0].register_forward_hook(lambda *args: None), False),
    "patched transform": (patch_transform, False),
    "patched env": (patch_base, False),
    "override": (override, False),
    "function": (lambda env: env.append_transform(lambda data: data.set("observation", -data["observation"])), False),
    "type checks": (check_types, False),
    "limit": (lambda env: setattr(env.transform[2], "max_steps", 5), True),
    "frame skip": (lambda env: setattr(env.base_env, "frame_skip", 2), True),
    "new statistics": (lambda env: setattr(env.transform[0], "loc", torch.tensor(3.0)), True),
    "statistics in place": (lambda env: env.transform[0].scale.mul_(2), True),
    "stock transform": (lambda env: env.append_transform(RewardScaling(0.0, 3.0)), True),
}


@pytest.mark.parametrize("policy", [None, constant(0.5)])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_the_middle_of_a_collectors_life_is_followed(name, policy, fed_noise, fast_calls, monkeypatch):
    change, stays_fast = CHANGES[name]
    results = []
    for fast in ("1", "0"):
        monkeypatch.setenv("TORCHRL_FAST", fast)
        fed_noise.rewind()
        collector = Collector(dressed(counting("gym", 20)), policy, frames_per_batch=4)
        batches = [collector.next()]
        assert bool(fast_calls) == (fast == "1")
        fast_calls.clear()
        change(collector.env)
        results.append([*batches, collector.next(), collector.next()])
        assert bool(fast_calls) == (fast == "1" and stays_fast)
        assert (torchrl.explain(collector).lane != "general") == bool(fast_calls)
        fast_calls.clear()
    for fast, general in zip(*results, strict=True):
        assert_same(fast, general)


def test_a_collector_can_change_lanes_back_and_forth(fast_calls, monkeypatch):
    collector, batches = Collector(counting("gym", 5).append_transform(StepCounter()), frames_per_batch=2), []
    for fast in "10101":
        monkeypatch.setenv("TORCHRL_FAST", fast)
        batches.append(collector.next())
    batch = torch.cat(batches)
    assert fast_calls == ["_batch"] * 3
    assert column(batch, "observation") == column(batch, "step_count") == [0, 1, 2, 3, 4] * 2
    assert batch["collector", "traj_ids"].tolist() == [0] * 5 + [1] * 5


@pytest.mark.parametrize("method", ["step", "step_mdp", "rand_action", "reset"])
def test_an_overridden_public_method_is_called(method):
    calls = []

    def counted(self, *args, **kwargs):
        calls.append(method)
        return getattr(GymWrapper, method)(self, *args, **kwargs)

    env = type("Counted", (GymWrapper,), {method: counted})(CountingGym(1))
    env.rollout(4, break_when_any_done=False)
    assert len(calls) >= 3
    assert f"overrides {method}" in str(torchrl.explain(env))


def test_gradients_leave_the_lane():
    env = counting("gym", 9).append_transform(RewardSum())
    env.rollout(2)
    total = torch.ones(1, requires_grad=True)
    batch = env.rollout(2, auto_reset=False, tensordict=env.reset().set("episode_reward", total))
    batch["next", "episode_reward"].sum().backward()
    assert total.grad.item() == 2

    env = counting("gym", 9).append_transform(ObservationNorm(0.0, 1.0, in_keys=["observation"]))
    env.rollout(2)
    scale = env.transform.scale.requires_grad_()
    env.rollout(3)["next", "observation"].sum().backward()
    assert scale.grad.sum().item() == 1 + 2 + 3


def test_a_soft_one_hot_action_is_not_rounded_to_zeros():
    env = GymEnv("CartPole-v1")
    env.rand_step(env.reset())
    data = env.step(env.reset().set("action", torch.tensor([0.3, 0.7])))
    assert data["next", "observation"][1] > data["observation"][1]  # pushed to the right


def test_a_lane_built_in_inference_mode_serves_later_calls():
    env = dressed(counting("gym"))
    with torch.inference_mode():
        first = env.rollout(3, constant(1))
    assert_same(first, env.rollout(3, constant(1)))


def test_explain(monkeypatch):
    assert "CountingEnv has its own _step" in str(torchrl.explain(CountingEnv()))
    env = dressed(counting("gym"))
    assert torchrl.explain(env).lane == "in-place stepping"
    explanation = torchrl.explain(Collector(env, nn.Sequential(nn.Dropout(), nn.Linear(1, 1)), frames_per_batch=1))
    assert (explanation.subject, explanation.lane) == ("Collector", "in-place stepping")
    assert "no native policy" in explanation.obstacles[0]
    monkeypatch.setenv("TORCHRL_FAST", "0")
    assert str(torchrl.explain(env)) == "TransformedEnv: general\n  no in-place stepping: TORCHRL_FAST=0"
