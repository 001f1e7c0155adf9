import copy
import pickle

import pytest
import torch
from env_fixtures import CountingEnv, Drift, Team, column, constant, counting, counting_batch
from tensordict import TensorDict

from torchrl.data import Bounded, Categorical, Composite, NonTensor, OneHot, Unbounded
from torchrl.envs import GymEnv, RewardSum, SerialEnv, StepCounter, Transform, TransformedEnv, check_env_specs

both_kinds = pytest.mark.parametrize("kind", ["own", "gym"])


def returning(**changes):
    """An env whose second step differs from its first. None removes a key."""

    class Changed(CountingEnv):
        def _step(self, tensordict):
            data = super()._step(tensordict)
            if self.count > 1:
                data = TensorDict({key: value for key, value in {**data, **changes}.items() if value is not None})
            return data

    return Changed(9)


def test_reset_and_step_follow_the_layout():
    env = CountingEnv(1)
    data = env.reset()
    assert set(data.keys()) == {"observation", "done", "terminated"}
    assert env.step(env.rand_action(data)) is data
    after = {key: (value.dtype, value.tolist()) for key, value in data["next"].items()}
    flag, one = (torch.bool, [True]), (torch.float32, [1])
    assert after == {"observation": one, "reward": one, "done": flag, "terminated": flag}
    assert set(env.step_mdp(data).keys()) == {"observation", "action", "done", "terminated"}
    stepped, following = env.step_and_maybe_reset(env.rand_action(env.reset()))
    assert (stepped["next", "observation"].item(), following["observation"].item()) == (1, 0)
    assert set(following.keys()) == {"observation", "action", "done", "terminated"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"done": True}, [True, True, False]),
        ({"terminated": True}, [True, True, False]),
        ({"truncated": True}, [True, False, True]),
        ({"done": True, "truncated": True}, [True, False, True]),
        ({"done": True, "terminated": False}, [True, False, True]),
        ({"done": False, "terminated": True}, [True, True, False]),
        ({"terminated": True, "truncated": True}, [True, True, True]),
        ({"done": 0.0}, [False, False, False]),
    ],
)
def test_missing_flags_follow_from_the_others(given, expected):
    after = returning(**{"done": None, **given}).add_truncated_keys().rollout(2)["next"]
    assert [column(after, name)[1] for name in ("done", "terminated", "truncated")] == expected


def test_a_scalar_reward_gets_the_shape_and_dtype_of_its_spec():
    reward = returning(reward=torch.tensor(2, dtype=torch.float64)).rollout(4)["next", "reward"]
    torch.testing.assert_close(reward, torch.tensor([[1.0], [2], [2], [2]]))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"observation": None}, KeyError, "_step must return 'observation'"),
        ({"reward": None}, KeyError, "_step must return 'reward'"),
        ({"done": None}, KeyError, "_step must return 'done' or 'terminated'"),
        ({"observation": torch.zeros(3, 1)}, ValueError, r"_step returned 'observation' with shape \[3, 1\].*\[1\]"),
        ({"done": torch.zeros(2)}, ValueError, r"_step returned 'done' with shape \[2\].*\[1\]"),
        ({"observation": "text"}, TypeError, "_step must return 'observation' as a tensor"),
    ],
)
def test_a_wrong_result_is_refused_on_any_step(changes, error, message):
    with pytest.raises(error, match=message):
        returning(**changes).rollout(3)


@pytest.mark.parametrize("method", ["_step", "_reset"])
def test_returning_none_is_refused(method):
    env = CountingEnv()
    setattr(env, method, lambda tensordict: None)
    with pytest.raises(TypeError, match=f"CountingEnv.{method} must return a TensorDict, got NoneType"):
        env.rollout(2)


def test_bad_input_is_refused():
    env = CountingEnv()
    with pytest.raises(KeyError, match="needs the key 'action'"):
        env.step(env.reset())
    with pytest.raises(ValueError, match=r"expected batch_size \[\], got \[2\]"):
        env.step(TensorDict(action=torch.zeros(2, 1), batch_size=[2]))
    with pytest.raises(ValueError, match="'_reset' must be bool"):
        env.reset(TensorDict(_reset=torch.ones(1)))
    with pytest.raises(ValueError, match="nan"):
        env.rollout(2, constant("nan"))
    env.close()
    env.close()
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()


@pytest.mark.parametrize("action", [torch.tensor(1), torch.tensor([1]), torch.tensor([0, 0]), torch.tensor([0.3, 0.7])])
def test_an_action_that_is_not_one_hot_is_refused_on_the_first_step(action):
    env = GymEnv("CartPole-v1")
    env.rollout(2)
    with pytest.raises(ValueError, match="categorical_action_encoding=True"):
        env.rollout(1, lambda data: data.set("action", action))


@both_kinds
def test_a_stored_transition_survives_later_steps_and_resets(kind):
    env = counting(kind)
    stored = env.step(env.rand_action(env.reset()))
    before = stored.clone()
    env.step(env.rand_action(env.step_mdp(stored)))
    assert "next" not in env.reset(stored)
    assert "reward" not in env.reset(stored["next"])
    assert (stored == before).all()


def test_an_env_that_changes_its_input_in_place_leaves_the_earlier_steps_alone():
    class Careless(Drift):
        def _step(self, tensordict):
            data = super()._step(tensordict)
            tensordict["position"].fill_(-1)
            return data

    assert column(Careless().rollout(3, constant(1)), "next", "position") == [1, 2, 3]


@both_kinds
def test_partial_resets_leave_the_other_envs_running(kind):
    env = counting_batch(kind, 2, 5).append_transform(StepCounter()).append_transform(RewardSum())
    batch = env.rollout(5, constant(1), break_when_any_done=False)
    for key in ("observation", "step_count", "episode_reward"):
        assert column(batch, key) == [[0, 1, 0, 1, 0], [0, 1, 2, 3, 4]]
        assert column(batch, "next", key) == [[1, 2, 1, 2, 1], [1, 2, 3, 4, 5]]
    assert not batch["done"].any()


@both_kinds
def test_a_reset_request_is_served_in_place_and_removed(kind):
    env = counting_batch(kind, 9, 9)
    data = env.step_mdp(env.step(env.rand_action(env.reset())))
    for mask, expected in (([False, False], [1, 1]), ([True, False], [0, 1])):
        assert env.reset(data.set("_reset", torch.tensor(mask)[:, None])) is data
        assert column(data, "observation") == expected
        assert "_reset" not in data
    assert column(env.step(data), "next", "observation") == [1, 2]


@both_kinds
def test_a_partial_step_keeps_the_other_envs(kind):
    env = counting_batch(kind, 9, 9)
    data = env.step_mdp(env.step(constant(1)(env.reset())))
    after = env.step(data.set("_step", torch.tensor([False, True])))["next"]
    assert (column(after, "observation"), column(after, "reward")) == ([1, 2], [0, 1])


@pytest.mark.parametrize("done_key", [("done",), ("agents", "done")])
def test_nested_agents(done_key):
    env = Team(done_key=done_key)
    check_env_specs(env, break_when_any_done="both")
    assert (env.action_key, env.reward_key) == (("agents", "action"), ("agents", "reward"))
    assert env.action_spec_unbatched == Categorical(4, (3,))
    batch = env.rollout(5, break_when_any_done=False)
    assert batch["agents"].batch_size == batch["next", "agents"].batch_size == (2, 5, 3)
    assert batch["agents", "observation"][..., 0, 0].tolist() == [[0, 1, 0, 1, 0], [0, 1, 2, 3, 4]]
    assert torch.equal(batch["next", "agents", "reward"][..., 0], batch["agents", "action"].float())
    assert not {"reward", "_reset"} & set(batch["agents"].keys())
    assert env.rollout(9).shape == (2, 2)
    assert env.rollout(9, break_when_all_done=True)["next", "agents", "observation"][0, :, 0, 0].max() == 2
    nested = SerialEnv(2, lambda: Team(done_key=done_key)).rollout(5, break_when_any_done=False)
    assert nested["agents", "observation"][1, ..., 0, 0].tolist() == [[0, 1, 0, 1, 0], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize("transformed", [False, True])
def test_a_stateless_env_takes_its_batch_from_its_input_and_passes_gradients(transformed):
    env = Drift().append_transform(RewardSum()).append_transform(StepCounter(9)) if transformed else Drift()
    check_env_specs(env)
    push = torch.ones(1, requires_grad=True)
    start = env.reset(TensorDict(batch_size=[4]))
    batch = env.rollout(3, lambda data: data.set("action", push.expand(4, 1)), auto_reset=False, tensordict=start)
    assert (batch.batch_size, batch.names) == ((4, 3), [None, "time"])
    batch["next", "reward"].sum().backward()
    assert push.grad.item() == 4 * (1 + 2 + 3)
    assert env.rollout(2, tensordict=TensorDict(batch_size=[5, 2]))["action"].unique().numel() == 20


def test_seeds():
    env = CountingEnv()
    assert [env.set_seed(seed) for seed in (0, 1, 42)] == [795726461, 4087425277, 1445067485]
    assert (env.set_seed(3, static_seed=True), env.seed) == (3, 3)
    serial = counting_batch("own", 2, 2)
    assert (serial.set_seed(0), serial.seed) == (2841183792, [0, 795726461])
    with pytest.raises(ValueError, match="seed"):
        env.set_seed(-1)


def test_specs_carry_the_batch_and_are_locked():
    env = SerialEnv(2, lambda: GymEnv("CartPole-v1"))
    assert (env.action_spec.shape, env.action_spec_unbatched.shape, env.numel()) == ((2, 2), (2,), 2)
    assert set(env.input_spec) == {"full_action_spec", "full_state_spec"}
    assert set(env.output_spec) == {"full_observation_spec", "full_reward_spec", "full_done_spec"}
    with pytest.raises(KeyError, match="done_keys"):
        _ = env.done_key
    with pytest.raises(RuntimeError, match="locked"):
        env.observation_spec["more"] = Unbounded((2, 1))


def test_a_transformed_env_follows_its_base_envs_specs():
    base = CountingEnv()
    env = TransformedEnv(TransformedEnv(base, StepCounter()), auto_unwrap=False)
    env.rollout(2)
    base.action_spec = OneHot(3)
    assert env.rollout(2)["action"].shape == (2, 3)


def test_a_transformed_env_uses_its_base_envs_own_random_actions():
    class Picky(CountingEnv):
        def rand_action(self, tensordict=None):
            return constant(0.5)(tensordict)

    for env in (Picky(), Picky().append_transform(StepCounter())):
        assert column(env.rollout(3), "action") == [0.5] * 3


@both_kinds
@pytest.mark.parametrize("as_class", [False, True])
def test_done_follows_a_flag_that_a_users_transform_raises(kind, as_class):
    def stop(data):
        return data.set("terminated", data["observation"] >= 2)

    class Stop(Transform):
        def _call(self, data):
            return stop(data)

    assert column(counting(kind, 9).append_transform(Stop() if as_class else stop).rollout(5), "next", "done") == [0, 1]


def test_text_and_undeclared_entries_survive_partial_resets():
    class Chatty(CountingEnv):
        def __init__(self, length):
            super().__init__(length)
            self.observation_spec = Composite(observation=Unbounded(1), text=NonTensor((), example_data=""))

        def _reset(self, tensordict):
            return super()._reset(tensordict).update({"text": "start", "extra": self.count + 7})

        def _step(self, tensordict):
            data = super()._step(tensordict)
            return data.update({"text": f"at {int(self.count)}", "extra": self.count + 7})

    batch = SerialEnv(2, [lambda: Chatty(2), lambda: Chatty(5)]).rollout(3, break_when_any_done=False)
    assert batch.get("text").tolist() == [["start", "at 1", "start"], ["start", "at 1", "at 2"]]
    assert column(batch, "extra") == [[7, 8, 7], [7, 8, 9]]


def test_a_serial_env_of_envs_with_different_shapes():
    class Wide(CountingEnv):
        def __init__(self):
            super().__init__(2)
            self.observation_spec = Composite(observation=Unbounded(3))

        def _reset(self, tensordict):
            return super()._reset(tensordict).set("observation", self.count.expand(3))

        def _step(self, tensordict):
            return super()._step(tensordict).set("observation", self.count.expand(3))

    batch = SerialEnv(2, [Wide, lambda: CountingEnv(5)]).rollout(3, break_when_any_done=False)
    assert batch[0]["observation"].tolist() == [[0] * 3, [1] * 3, [0] * 3]
    assert column(batch[1], "observation") == [0, 1, 2]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (Composite(observation=Unbounded(1, dtype=torch.float64)), "dtype"),
        (Composite(observation=Bounded(0, 1, (1,))), "outside its spec"),
        (Composite(observation=Unbounded(())), "shape"),
        (Composite(), "In the data only"),
    ],
)
def test_check_env_specs_names_the_fault(spec, message):
    env = CountingEnv()
    check_env_specs(env)
    env.observation_spec = spec
    with pytest.raises(AssertionError, match=message):
        check_env_specs(env)


def test_check_env_specs_leaves_its_input_alone():
    given = TensorDict(batch_size=[2])
    check_env_specs(Drift(), tensordict=given)
    assert given.is_empty()


def test_constructor_options():
    env = CountingEnv(run_type_checks=True)
    env.count = env.count.double()
    with pytest.raises(TypeError, match="float64"):
        env.reset()
    env = CountingEnv(spec_locked=False, device="cpu")
    env.rollout(2)
    env.full_action_spec["action"] = OneHot(4)
    batch = env.rollout(2)
    assert (batch["action"].shape, batch.device, batch["next"].device) == ((2, 4), *[torch.device("cpu")] * 2)
    for allowed in (True, False):
        env = CountingEnv(allow_done_after_reset=allowed)
        env._reset = lambda data: TensorDict(observation=torch.zeros(1), done=torch.tensor([True]))
        if allowed:
            assert env.reset()["done"]
        else:
            with pytest.raises(RuntimeError, match="done right after a reset"):
                env.reset()


@both_kinds
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_a_used_env_is_independent(kind, duplicate):
    env = counting_batch(kind, 9, 9).append_transform(StepCounter())
    data = env.step_mdp(env.rollout(2)[:, -1])
    twin = duplicate(env)
    for each in (twin, env):
        assert column(each.step(data.clone()), "next", "observation") == [3, 3]
