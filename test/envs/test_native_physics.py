"""Native envs against the real Gymnasium, on the kernels and on the torch references."""

import math

import gymnasium
import numpy as np
import pytest
import torch

from torchrl.envs import GymEnv, NativeEnv, check_env_specs
from torchrl.ops import _extension as ext
from torchrl.ops.env_models import MODELS

NAMES = [name for name in NativeEnv.available_envs if name in gymnasium.registry]
# Our parameters, and the same as attributes of Gymnasium's env.
CHANGED = {
    "CartPole-v1": (
        {"gravity": 7.0, "cart_mass": 2.0, "pole_mass": 0.5, "half_length": 0.8, "force": 13.0},
        {"gravity": 7.0, "masspole": 0.5, "total_mass": 2.5, "length": 0.8, "polemass_length": 0.4, "force_mag": 13.0},
    ),
    "Pendulum-v1": ({"gravity": 7.0, "mass": 1.3, "length": 0.6}, {"g": 7.0, "m": 1.3, "l": 0.6}),
    "Acrobot-v1": (
        {"mass_1": 1.2, "mass_2": 0.7, "length_1": 1.1, "center_1": 0.4, "center_2": 0.6, "inertia": 0.9, "torque": 2},
        {"LINK_MASS_1": 1.2, "LINK_MASS_2": 0.7, "LINK_LENGTH_1": 1.1, "LINK_COM_POS_1": 0.4, "LINK_COM_POS_2": 0.6}
        | {"LINK_MOI": 0.9, "AVAIL_TORQUE": [-2.0, 0.0, 2.0]},
    ),
    "MountainCar-v0": ({"force": 0.003, "gravity": 0.002}, {"force": 0.003, "gravity": 0.002}),
    "MountainCarContinuous-v0": ({"force": 0.004}, {"power": 0.004}),
}
# Wide enough to meet every wall, speed limit and goal.
STATES = {
    "CartPole-v1": ([-2.6, -3, -0.25, -3], [2.6, 3, 0.25, 3]),
    "Pendulum-v1": ([-100, -8], [100, 8]),
    "Acrobot-v1": ([-math.pi, -math.pi, -12, -28], [math.pi, math.pi, 12, 28]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}


@pytest.fixture(params=["kernels", "reference"])
def backend(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(ext, "native", None)


def gymnasium_step(env, action):
    return env.step(action.numpy() if action.is_floating_point() else int(action))


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_specs_are_those_of_gym_env(name, categorical):
    native, wrapped = (kind(name, categorical_action_encoding=categorical) for kind in (NativeEnv, GymEnv))
    assert native.specs == wrapped.specs
    assert set(native.rollout(3).keys(True, True)) == set(wrapped.rollout(3).keys(True, True))
    check_env_specs(NativeEnv(name, 3, categorical_action_encoding=categorical, privileged=True))


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_one_step_from_anywhere(name, changed, backend):
    parameters, attributes = CHANGED[name] if changed else ({}, {})
    env, real = NativeEnv(name, 301, categorical_action_encoding=True, **parameters), gymnasium.make(name).unwrapped
    vars(real).update(attributes)
    states = np.random.default_rng(0).uniform(*STATES[name], (301, len(env.state_names)))
    data = env.rand_action(env.set_state(states))
    if data["action"].is_floating_point():
        data["action"] = data["action"] * 1.5  # beyond the bounds
    after = env.step(data)["next"]
    expected = []
    for state, action in zip(states, data["action"], strict=True):
        real.state, real.steps_beyond_terminated = state.copy(), None
        expected.append((*gymnasium_step(real, action)[:3], real.state))
    observations, rewards, terminated, next_states = map(np.array, zip(*expected, strict=True))
    # Gymnasium rounds the continuous car's state to float32.
    tolerance = 1e-7 if name == "MountainCarContinuous-v0" else 1e-9
    np.testing.assert_allclose(env.get_state(), next_states, rtol=0, atol=tolerance)
    np.testing.assert_allclose(after["observation"], observations, rtol=2e-7, atol=1e-8)
    np.testing.assert_allclose(after["reward"][:, 0], rewards, rtol=2e-7)
    assert after["terminated"][:, 0].tolist() == after["done"][:, 0].tolist() == terminated.tolist()
    assert terminated.any() == (name != "Pendulum-v1")


@pytest.mark.parametrize("name", NAMES)
def test_a_whole_episode(name):
    env, real = NativeEnv(name, categorical_action_encoding=True), gymnasium.make(name)
    start = env.reset()
    real.reset()
    real.unwrapped.state = env.get_state().numpy()
    batch = env.rollout(2000, auto_reset=False, tensordict=start)
    steps = [gymnasium_step(real, action)[:4] for action in batch["action"]]
    observations, rewards, terminated, truncated = map(np.array, zip(*steps, strict=True))
    np.testing.assert_allclose(batch["next", "observation"], observations, atol=1e-5)
    np.testing.assert_allclose(batch["next", "reward"][:, 0], rewards, atol=1e-5)
    assert batch["next", "terminated"][:, 0].tolist() == terminated.tolist()
    assert batch["next", "truncated"][:, 0].tolist() == truncated.tolist()
    assert terminated[-1] or truncated[-1]


@pytest.mark.parametrize("name", NAMES)
def test_first_states_and_time_limit(name):
    env, real = NativeEnv(name, 500), gymnasium.make(name)
    assert env.simulator.max_steps == real.spec.max_episode_steps
    env.reset()
    real.reset(seed=0)
    expected = np.array([real.reset() and real.unwrapped.state for _ in range(500)])
    quantiles = [0, 0.25, 0.5, 0.75, 1]
    difference = np.quantile(env.get_state(), quantiles, axis=0) - np.quantile(expected, quantiles, axis=0)
    assert (abs(difference) <= 0.1 * np.ptp(expected, axis=0)).all()


def test_sine_is_accurate_for_large_angles():
    angles = torch.cat([torch.linspace(-7, 7, 2001, dtype=torch.float64), torch.randn(2000).double() * 2e5])
    env = NativeEnv("Pendulum-v1", len(angles), gravity=40 / 3)  # one step from rest then gives a speed of sin(angle)
    env.step(env.set_state(torch.stack([angles, 0 * angles], 1)).set("action", torch.zeros(len(angles), 1)))
    torch.testing.assert_close(env.get_state()[:, 1], angles.sin(), rtol=0, atol=5e-16)


def randomized_rollout(name):
    randomize = {key: (default, 1.5 * default) for key, (default, _) in MODELS[name].parameters.items()}
    env = NativeEnv(name, 21, max_episode_steps=12, randomize=randomize, privileged=True)
    env.set_seed(2**63 + 5)
    env.reset()
    actions = iter(env.action_spec.rand((30,)))
    return env.rollout(30, lambda data: data.set("action", next(actions)), break_when_any_done=False), env.get_state()


@pytest.mark.parametrize("name", MODELS)
def test_reference_equals_kernels(name, monkeypatch):
    batch, state = randomized_rollout(name)
    monkeypatch.setattr(ext, "native", None)
    reference, reference_state = randomized_rollout(name)
    torch.testing.assert_close(batch.to_dict(), reference.to_dict(), rtol=2e-7, atol=1e-9)
    torch.testing.assert_close(state, reference_state, rtol=0, atol=1e-11)
    assert torch.equal(batch["privileged"], reference["privileged"])


@pytest.mark.skipif(ext.native is None, reason="needs the extension")
@pytest.mark.parametrize("name", MODELS)
def test_instruction_sets_give_the_same_bits(name):
    states = []
    for instruction_set in ext.native.supported_instruction_sets():  # the best comes last, and so stays
        ext.native.use_instruction_set(instruction_set)
        states.append(randomized_rollout(name)[1])
    assert all(torch.equal(state, states[0]) for state in states)
