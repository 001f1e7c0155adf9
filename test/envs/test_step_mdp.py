import itertools

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from torchrl.envs import step_mdp


def step(group=()):
    """Root entries are 0, and those under "next" 1."""
    root = {(*group, name): torch.zeros(2) for name in ("observation", "other", "action", "done")}
    after = {("next", *group, name): torch.ones(2) for name in ("observation", "reward", "done")}
    return TensorDict(root | after, [2], names=["env"])


@pytest.mark.parametrize("group", [(), ("agents",)])
@pytest.mark.parametrize(("other", "reward", "done", "action"), list(itertools.product([False, True], repeat=4)))
def test_every_option(group, other, reward, done, action):
    data = step(group)
    keys = {"reward_keys": (*group, "reward"), "done_keys": [(*group, "done")], "action_keys": [(*group, "action")]}
    result = step_mdp(data, None, other, not reward, not done, not action, **keys)
    wanted = {"observation": True, "other": other, "reward": reward, "done": done, "action": action}
    expected = {name: float(name not in ("other", "action")) for name in wanted if wanted[name]}
    assert {name: value[0].item() for name, value in (result[group] if group else result).items()} == expected
    assert "next" not in result
    assert result.names == ["env"]
    result[(*group, "added")] = result[(*group, "observation")] = torch.full((2,), 5.0)
    assert set(data.keys(True)) == set(step(group).keys(True))
    assert (data == step(group)).all()


def test_defaults_destination_and_lazy_stacks():
    assert set(step_mdp(step()).keys()) == {"observation", "other", "done"}
    destination = TensorDict(batch_size=[2])
    assert step_mdp(step(), destination) is destination
    assert destination["observation"].tolist() == [1, 1]
    ragged = lazy_stack([TensorDict({"x": torch.zeros(n), ("next", "x"): torch.ones(n)}) for n in (1, 2)])
    assert [part["x"].tolist() for part in step_mdp(ragged).unbind(0)] == [[1], [1, 1]]
    with pytest.raises(KeyError, match="'next'"):
        step_mdp(TensorDict())
