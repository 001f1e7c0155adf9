import pytest
import torch
from env_fixtures import CountingEnv, column, constant, counting, counting_batch
from tensordict import TensorDict
from torch import nn

from torchrl.data import Bounded, Categorical
from torchrl.envs import StepCounter

both_kinds = pytest.mark.parametrize("kind", ["own", "gym"])


@both_kinds
@pytest.mark.parametrize("policy", [None, constant(1)])
@pytest.mark.parametrize("length", [1, 32, 33, 300])
def test_it_stops_at_the_first_end(kind, policy, length):
    batch = counting(kind, length).rollout(10**9, policy)
    assert batch.names == batch["next"].names == ["time"]
    assert column(batch, "observation") == list(range(length))
    assert column(batch, "next", "done") == [False] * (length - 1) + [True]


@both_kinds
def test_it_can_reset_and_go_on(kind):
    batch = counting(kind).rollout(7, break_when_any_done=False)
    assert column(batch, "observation") == [0, 1, 2, 0, 1, 2, 0]
    assert column(batch, "next", "observation") == [1, 2, 3, 1, 2, 3, 1]
    assert not batch["done"].any()


@both_kinds
def test_it_can_wait_for_all_envs(kind):
    batch = counting_batch(kind, 2, 4).append_transform(StepCounter()).rollout(9, constant(1), break_when_all_done=True)
    assert column(batch, "next", "done") == [[0, 1, 1, 1], [0, 0, 0, 1]]
    assert column(batch, "next", "reward") == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert column(batch, "next", "observation") == column(batch, "next", "step_count") == [[1, 2, 2, 2], [1, 2, 3, 4]]
    assert not batch["done"].any()
    assert "_step" not in batch


@both_kinds
def test_it_can_continue_from_given_data_and_leaves_that_alone(kind):
    env = counting(kind, 9)
    start = env.step_mdp(env.rollout(2)[-1])
    before = start.clone()
    assert column(env.rollout(2, auto_reset=False, tensordict=start), "observation") == [2, 3]
    assert column(env.rollout(2, tensordict=start), "observation") == [0, 1]
    assert (start == before).all()


@pytest.mark.parametrize(("stops", "expected"), [(True, [1, 2]), (False, [0, 1, 2, 0])])
def test_callback(stops, expected):
    seen = []
    counting("gym").rollout(
        5, None, lambda env, data: seen.append(data["observation"].item()), break_when_any_done=stops
    )
    assert seen == expected


def test_set_truncated():
    env = CountingEnv(9)
    with pytest.raises(RuntimeError, match="add_truncated_keys"):
        env.rollout(2, set_truncated=True)
    after = env.add_truncated_keys().rollout(2, set_truncated=True, storing_device="cpu")["next"]
    assert [column(after, name) for name in ("done", "truncated", "terminated")] == [[0, 1], [0, 1], [0, 0]]
    assert after.device == torch.device("cpu")


def test_a_serial_env_can_gain_truncated_flags():
    batch = counting_batch("own", 9, 9).add_truncated_keys().rollout(2, set_truncated=True)
    assert column(batch, "next", "truncated") == [[0, 1], [0, 1]]


@both_kinds
def test_a_plain_module_is_a_policy_and_keeps_its_gradients(kind):
    policy = nn.Linear(1, 1)
    counting(kind).rollout(3, policy, auto_cast_to_device=True)["action"].sum().backward()
    assert (policy.weight.grad.item(), policy.bias.grad.item()) == (0 + 1 + 2, 3)


def test_a_policy_may_reuse_its_output_and_return_strided_values():
    action = torch.zeros(1)
    matrix = torch.arange(4.0).view(2, 2)
    batch = CountingEnv().rollout(3, lambda data: TensorDict(action=action.add_(0.25), other=matrix.T))
    assert column(batch, "action") == [0.25, 0.5, 0.75]
    assert batch["other"].tolist() == [[[0, 2], [1, 3]]] * 3


def test_extras_under_next_stay_there():
    batch = CountingEnv().rollout(3, lambda data: constant(1)(data).set(("next", "note"), data["observation"] + 5))
    assert type(batch) is TensorDict
    assert "note" not in batch
    assert column(batch, "next", "note") == [5, 6, 7]


def test_steps_that_differ_are_stacked_lazily():
    def growing(data):
        return constant(1)(data).set("history", torch.ones(max(1, int(data["observation"]))))

    assert [len(step["history"]) for step in CountingEnv(4).rollout(4, growing).unbind(0)] == [1, 1, 2, 3]
    with pytest.raises(RuntimeError, match="return_contiguous"):
        CountingEnv(4).rollout(4, growing, return_contiguous=True)


def test_gradients_that_start_midway_are_kept():
    push = torch.ones(1, requires_grad=True)
    batch = CountingEnv(40).rollout(
        40, lambda data: data.set("action", push * 1 if data["observation"] > 31 else push.data)
    )
    batch["action"].sum().backward()
    assert (push.grad.item(), column(batch, "observation")) == (8, list(range(40)))


@pytest.mark.parametrize("change", ["mask", "spec", "bound", "bound in place"])
def test_random_actions_follow_a_spec_that_changes(change):
    class Narrowing(CountingEnv):
        def _step(self, tensordict):
            if change == "mask":
                self.action_spec.update_mask(torch.arange(9) == 0)
            elif change == "spec":
                self.action_spec = Bounded(0, 0, (1,))
            elif change == "bound":
                self.action_spec.space.high = torch.zeros(1)
            else:
                self.action_spec.space.high.zero_()
            return super()._step(tensordict)

    env = Narrowing(20)
    env.action_spec = Categorical(9) if change == "mask" else Bounded(0, 1, (1,))
    assert not env.rollout(20)["action"][1:].any()


def test_random_actions_are_not_repeated():
    assert CountingEnv(600).rollout(600)["action"].unique().numel() > 595


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_steps": 0}, ValueError, "max_steps"),
        ({"auto_reset": False}, ValueError, "tensordict"),
        ({"break_when_any_done": True, "break_when_all_done": True}, ValueError, "both"),
        ({"policy": lambda data: torch.zeros(1)}, TypeError, "must return a TensorDict"),
        ({"policy": 3}, TypeError, "callable"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        CountingEnv().rollout(**{"max_steps": 2, **options})
