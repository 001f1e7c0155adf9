"""NativeEnv's streams, state, parameters, checks and lanes."""

import copy
import math
import pickle

import pytest
import torch

import torchrl
from torchrl.envs import Compose, NativeEnv, RewardSum, SerialEnv, StepCounter, TransformedEnv
from torchrl.ops import _extension as ext


@pytest.fixture(params=["kernels", "reference"])
def backend(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(ext, "native", None)


def seeded(env, seed=3):
    env.set_seed(seed)
    return env


def pendulums(count=4, **options):
    options = {"max_episode_steps": 5, "randomize": {"mass": (0.5, 1.5)}, "privileged": True, **options}
    return NativeEnv("Pendulum-v1", count, **options)


def play(env, steps=12, start=None):
    torch.manual_seed(7)
    return env.rollout(steps, break_when_any_done=False, auto_reset=start is None, tensordict=start)


def assert_same(left, right):
    torch.testing.assert_close(left.to_dict(), right.to_dict(), rtol=0, atol=0)


def test_streams_are_split_mix(backend):
    env = NativeEnv("CartPole-v1")
    env.simulator.keys.fill_(1234567)
    env.reset()
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423, 4593380528125082431]
    assert env.get_state().tolist() == [-0.05 + 0.1 * (bits >> 11) / 2**53 for bits in published]


def test_a_stream_depends_on_seed_and_index_alone(backend):
    def starts(count, seed=3):
        env = seeded(NativeEnv("CartPole-v1", count), seed)
        return torch.stack([env.reset()["observation"] for _ in range(3)], -2)

    many = starts(70)
    assert torch.equal(many[:5], starts(5))
    assert torch.equal(many[0], starts(None))
    assert len(torch.cat([many, starts(70, seed=4)]).reshape(-1, 4).unique(dim=0)) == 2 * 70 * 3


def test_unseeded_envs_follow_torch():
    def start():
        return NativeEnv("CartPole-v1").reset()["observation"]

    torch.manual_seed(1)
    first, second = start(), start()
    torch.manual_seed(1)
    assert torch.equal(start(), first)
    assert not torch.equal(first, second)


def test_partial_reset(backend):
    env, whole = seeded(pendulums()), seeded(pendulums())
    data = env.step_mdp(env.rand_step(env.reset()))
    before, mask = env.get_state(), torch.tensor([True, False, False, True])
    fresh = env.reset(data.clone().set("_reset", mask[:, None]))
    whole.reset()
    assert_same(fresh.exclude("action")[mask], whole.reset()[mask])
    assert_same(fresh[~mask], data[~mask])
    assert torch.equal(env.get_state()[~mask], before[~mask])
    truncated = play(env, 5, fresh)["next", "truncated"][..., 0]
    assert truncated.long().argmax(1).tolist() == [4, 3, 3, 4]


def test_partial_step():
    env = pendulums(2)
    data = env.reset().set("_step", torch.tensor([True, False]))
    before = env.get_state()
    after = env.rand_step(data)["next"]
    assert (env.get_state() == before).all(1).tolist() == [False, True]
    assert torch.equal(after["observation"][1], data["observation"][1])
    assert (after["reward"][:, 0] == 0).tolist() == [False, True]


@pytest.mark.parametrize("how", ["state_dict", "pickle", "deepcopy"])
def test_a_copy_continues_alike(how):
    env = seeded(pendulums()).append_transform(StepCounter())
    start = env.step_mdp(play(env, 7)[:, -1]).exclude("action")
    saved = env.state_dict()
    twin = copy.deepcopy(env) if how == "deepcopy" else pickle.loads(pickle.dumps(env))
    expected = play(env, start=start)
    if how == "state_dict":
        twin = pendulums().append_transform(StepCounter())
        play(twin)
        twin.load_state_dict(saved)
    assert_same(play(twin, start=start), expected)


def test_moved_or_cast_storage_keeps_working():
    env, twin = seeded(pendulums()), seeded(pendulums())
    assert_same(play(env), play(twin))
    env.float().simulator.values.share_memory_()
    assert_same(play(env), play(twin))
    assert torch.equal(env.get_state(), twin.get_state())


def test_each_episode_draws_the_parameters_that_it_runs_on(backend):
    env = pendulums(50, length=2.0)
    assert env.parameter_names == ("gravity", "mass", "length")
    batch = play(env, 10)
    gravity, mass, length = batch["privileged"].unbind(-1)
    assert torch.equal(batch["privileged"], batch["next", "privileged"])
    assert (gravity.unique().tolist(), length.unique().tolist()) == ([10.0], [2.0])
    assert (mass.view(100, 5) == mass.view(100, 5)[:, :1]).all()
    assert len(mass.unique()) == 100
    assert 0.5 <= mass.min() < 0.6 < 1.4 < mass.max() <= 1.5
    _, sin, spin = batch["observation"].unbind(-1)
    expected = spin + 0.05 * (7.5 * sin + 0.75 / mass * batch["action"][..., 0])
    torch.testing.assert_close(batch["next", "observation"][..., 2], expected)


def test_no_time_limit():
    assert not play(NativeEnv("Pendulum-v1", max_episode_steps=-1), 201)["next", "done"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_name": "Pendulm-v1"}, "Did you mean 'Pendulum-v1'"),
        ({"num_envs": 0}, "num_envs must be"),
        ({"max_episode_steps": 0}, "max_episode_steps must be"),
        ({"privileged": "no"}, "privileged must be"),
        ({"mas": 1}, "no parameter 'mas'. Did you mean 'mass'"),
        ({"randomize": {"lenght": (1, 2)}}, "Did you mean 'length'"),
        ({"mass": 0}, "mass must be a finite number, above 0"),
        ({"gravity": -1}, "gravity must be a finite number, 0 or more"),
        ({"mass": math.nan}, "mass must be"),
        ({"mass": "1"}, "mass must be"),
        ({"mass": (1, 2)}, "mass must be"),
        ({"randomize": {"mass": (0, 1)}}, "mass must be"),
        ({"randomize": {"mass": (2, 1)}}, "low <= high"),
        ({"randomize": {"mass": 1}}, r"must be \(low, high\)"),
        ({"randomize": ["mass"]}, "randomize must be a dict"),
        ({"randomize": {"mass": (1, 2)}, "mass": 1}, "both fixed and in randomize"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NativeEnv(**{"env_name": "Pendulum-v1", **options})


def test_bad_states():
    with pytest.raises(ValueError, match=r"expected shape \[4, 2\], got \[4, 3\]"):
        pendulums().set_state(torch.zeros(4, 3))
    with pytest.raises(ValueError, match="finite"):
        pendulums().set_state([0, math.inf])


@pytest.mark.parametrize(
    ("name", "categorical", "bad"),
    [
        *[("CartPole-v1", True, index) for index in (2, -1, 2**32, math.nan, 0.5)],
        *[("Acrobot-v1", False, row) for row in ([0, 0, 0], [1, 1, 0], [2, -1, 0], [0.2, 0.3, 0.5])],
        *[("Pendulum-v1", False, [value]) for value in (math.nan, -math.inf)],
    ],
)
def test_an_invalid_action_moves_no_env(name, categorical, bad, backend):
    env = NativeEnv(name, 130, categorical_action_encoding=categorical).append_transform(StepCounter())
    data = env.rand_action(env.step_mdp(env.rand_step(env.reset())))
    before, bad = env.get_state(), torch.tensor(bad)
    with pytest.raises(ValueError, match="action"):
        env.step(data.clone().set("action", torch.cat([data["action"][1:].to(bad.dtype), bad[None]])))
    assert torch.equal(env.get_state(), before)
    assert (env.step(data)["next", "step_count"] == 2).all()


@pytest.mark.lanes
@pytest.mark.parametrize(("name", "count"), [*((name, 19) for name in NativeEnv.available_envs), ("CartPole-v1", None)])
def test_native_rollout_equals_the_general_lane(name, count, fed_noise, monkeypatch):
    def run():
        base = NativeEnv(name, count, max_episode_steps=25, privileged=True)
        env = seeded(TransformedEnv(base, Compose(StepCounter(), RewardSum())))
        fed_noise.rewind()
        return torchrl.explain(env).lane, play(env, 70), env.rollout(70)

    lane, *fast = run()
    monkeypatch.setenv("TORCHRL_FAST", "0")
    other_lane, *general = run()
    assert (lane, other_lane) == ("native rollout", "general")
    for batch, expected in zip(fast, general, strict=True):
        assert_same(batch, expected)
    assert fast[0]["next", "done"].sum() >= 2


@pytest.mark.lanes
@pytest.mark.parametrize("count", [40, 100, 300])
def test_threads_change_nothing(count):
    batches = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        batches.append(play(seeded(NativeEnv("CartPole-v1", count).append_transform(RewardSum())), 70))
    assert_same(*batches)


@pytest.mark.lanes
def test_members_of_a_serial_env(fed_noise, monkeypatch):
    batches = []
    for fast in "10":
        monkeypatch.setenv("TORCHRL_FAST", fast)
        fed_noise.rewind()
        batches.append(play(seeded(SerialEnv(2, lambda: NativeEnv("CartPole-v1", 3))), 40))
    assert_same(*batches)
