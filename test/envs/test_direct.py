"""A user's own env gives the same rollout whether or not its steps go straight into the batch."""

import pytest
import torch
from env_fixtures import CountingEnv, Drift, Team, assert_same, constant
from lane_fixtures import general_lane

import torchrl
from torchrl.collectors import Collector
from torchrl.envs._contract import Contract

pytestmark = pytest.mark.lanes


class Varied(CountingEnv):
    """`change(outputs, inputs, step)` alters what each step returns."""

    def __init__(self, change, truncates=False):
        super().__init__(length=7)
        self.change, self.steps = change, 0
        if truncates:
            self.add_truncated_keys()

    def _step(self, tensordict):
        self.steps += 1
        outputs = super()._step(tensordict)
        self.change(outputs, tensordict, self.steps)
        return outputs


def at_step(number, change):
    return lambda outputs, inputs, step: step == number and change(outputs, inputs)


def rollouts(make_env, *arguments, **options):
    def rollout():
        torch.manual_seed(0)
        return make_env().rollout(20, *arguments, **options)

    fast = rollout()
    with general_lane():
        return fast, rollout()


CHANGES = {
    "nothing": lambda outputs, inputs, step: None,
    "terminated only": lambda outputs, inputs, step: outputs.rename_key_("done", "terminated"),
    "both flags": lambda outputs, inputs, step: outputs.set("terminated", torch.tensor([step % 5 == 0])),
    "truncated": lambda outputs, inputs, step: outputs.set("truncated", torch.tensor([step % 5 == 0])),
    "an extra": lambda outputs, inputs, step: outputs.set("extra", torch.tensor(step)),
    "a nested extra": lambda outputs, inputs, step: outputs.set(("info", "extra"), torch.tensor(step)),
    "scalar rewards": lambda outputs, inputs, step: outputs.set("reward", torch.tensor(step)),
    "one scalar reward": at_step(11, lambda outputs, inputs: outputs.set("reward", torch.tensor(5))),
    "one float flag": at_step(11, lambda outputs, inputs: outputs.set("done", torch.ones(1))),
    "one more flag": at_step(11, lambda outputs, inputs: outputs.set("terminated", torch.tensor([True]))),
    "inputs changed in place": lambda outputs, inputs, step: inputs["observation"].neg_(),
    "a flag changed in place": at_step(11, lambda outputs, inputs: inputs["terminated"].fill_(True)),
    "inputs replaced": lambda outputs, inputs, step: inputs.set("action", inputs["action"] * 2),
    "inputs returned": lambda outputs, inputs, step: outputs.set("action", inputs["action"]),
}


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_rollouts_match(name, truncates, stops):
    assert_same(*rollouts(lambda: Varied(CHANGES[name], truncates), break_when_any_done=stops))


def test_most_steps_skip_the_checks(monkeypatch):
    checked, conform = [], Contract.conform
    monkeypatch.setattr(Contract, "conform", lambda *given: checked.append(given[2]) or conform(*given))
    env = CountingEnv(length=50)
    assert torchrl.explain(env).lane == "direct steps"
    assert env.rollout(200, break_when_any_done=False)["next", "observation"].sum() == 4 * 1275
    assert checked.count("_step") < 10


def test_a_step_with_other_keys_is_kept():
    change = at_step(11, lambda outputs, inputs: outputs.set("extra", torch.ones(1)))
    for fast, general in zip(*rollouts(lambda: Varied(change), break_when_any_done=False), strict=True):
        assert_same(fast, general)


def test_a_late_fault_is_reported():
    env = Varied(at_step(5, lambda outputs, inputs: outputs.set("observation", torch.ones(2))))
    with pytest.raises(ValueError, match="'observation' with shape"):
        env.rollout(20)
    actions = iter([*[torch.zeros(1)] * 5, torch.zeros(2)])
    with pytest.raises(ValueError, match="does not fit"):
        CountingEnv(length=50).rollout(20, lambda data: data.set("action", next(actions)))


def test_gradients_that_start_late_are_kept():
    weight, steps = torch.ones(1, requires_grad=True), iter(range(20))
    data = Drift().rollout(20, lambda data: data.set("action", weight * 1 if next(steps) == 10 else torch.zeros(1)))
    assert torch.autograd.grad(data["next", "reward"].sum(), weight)[0] == 10


def test_a_collector_goes_on_from_batch_to_batch():
    def collected():
        return list(Collector(CountingEnv(length=7), constant(0.5), frames_per_batch=10, total_frames=30))

    fast = collected()
    with general_lane():
        for first, second in zip(fast, collected(), strict=True):
            assert_same(first, second)


def test_an_overridden_step_is_called():
    class Doubling(CountingEnv):
        def step(self, tensordict):
            super().step(tensordict)["next", "reward"] *= 2
            return tensordict

    assert Doubling(length=50).rollout(20)["next", "reward"].sum() == 40
    assert torchrl.explain(Doubling()).lane == torchrl.explain(Team()).lane == "general"


def test_a_policy_may_read_what_came_of_its_last_action():
    inputs = []
    CountingEnv(length=50).rollout(20, lambda data: inputs.append(data) or constant(0)(data))
    assert [data["next", "observation"].item() for data in inputs] == list(range(1, 21))
    assert [data["next", "reward"].item() for data in inputs] == [1] * 20
