import math

import pytest
import torch

from torchrl.data import Categorical, OneHot
from torchrl.envs import NativeEnv
from torchrl.ops import _extension as ext
from torchrl.ops import noise, stepping
from torchrl.ops.lanes import Guard
from torchrl.ops.stepping import AtDone, Loop

pytestmark = pytest.mark.skipif(ext.native is None, reason="needs the extension")


def never(envs):
    return torch.zeros(envs, dtype=torch.bool)


@pytest.mark.parametrize(("envs", "steps"), [(1, 5), (3, 70), (8, 8), (21, 1), (75, 141), (300, 13)])
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.uint8, 1), (torch.uint8, 3), (torch.float32, 1), (torch.int64, 2), (torch.int64, 200)]
)
def test_every_step_lands_in_its_place(envs, steps, dtype, width):
    torch.set_num_threads(2)
    action, copied = torch.zeros(2, envs, width, dtype=dtype)
    drawn = torch.randint(256, (steps, envs, width), dtype=dtype)
    stages = [stepping.copy(copied, action, envs)]
    loop = Loop([envs], stepping.drawn_actions(action, envs), stages, [action], [copied], never(envs))
    (before, after), made = loop.run(steps, drawn, AtDone.RESET)
    assert made == steps
    assert torch.equal(before, drawn.transpose(0, 1))
    assert torch.equal(after, before)


@pytest.mark.parametrize("n", [2, 3, 7, 1000])
@pytest.mark.parametrize("kind", [Categorical, OneHot])
def test_random_choice_draws_as_the_spec_does(kind, n, monkeypatch):
    share = torch.rand(9, 37)
    share[0, :5] = torch.tensor([0, 1 - 2**-24, 1 / n, 0.5, (n - 1) / n])
    monkeypatch.setattr(noise, "uniform", lambda shape, *_: share.view(shape))
    expected = kind(n, dtype=torch.int64).rand((9, 37))
    action = torch.zeros_like(expected[0])
    loop = Loop([37], stepping.random_choice(action, n, 37), [], [action], [], never(37))
    assert torch.equal(loop.run(9, share, AtDone.RESET)[0][0], expected.transpose(0, 1))


@pytest.mark.parametrize("at_done", [AtDone.STOP, AtDone.RESET])
def test_a_fault_in_a_thread_is_raised_once(at_done):
    torch.set_num_threads(2)
    pipeline = NativeEnv("Pendulum-v1", 100)._pipeline(Guard())
    policy = stepping.drawn_actions(pipeline.inputs["action"], 100)
    loop = Loop([100], policy, pipeline.stages, [], [pipeline.outputs["reward"]], pipeline.outputs["done"])
    actions = torch.zeros(5, 100)
    actions[2, 77] = math.nan
    with pytest.raises(ValueError, match="expected finite numbers"):
        loop.run(5, actions, at_done)
    assert loop.run(5, actions.nan_to_num(), at_done)[0][0].isfinite().all()


@pytest.mark.parametrize(
    ("at_done", "counts", "left"),
    [
        (AtDone.STOP, [1, 2], 2),
        (AtDone.RESET, [1, 2, 1, 2], 0),
        (AtDone.RESET_UNLESS_LAST_STEP, [1, 2, 1, 2], 2),
    ],
)
def test_what_happens_at_done(at_done, counts, left):
    count, done = torch.zeros(1, dtype=torch.int64), never(1)
    stages = [stepping.flag(done, False, 1), stepping.counter(count, 2, never(1), done, 1)]
    (recorded,), made = Loop([1], None, stages, [], [count], done).run(4, None, at_done)
    assert (recorded[0, :made].tolist(), int(count)) == (counts, left)


@pytest.mark.parametrize("native", [True, False])
def test_number_trajectories(native, monkeypatch):
    if not native:
        monkeypatch.setattr(ext, "native", None)
    done, current = torch.tensor([[0, 1, 0, 1], [1, 1, 0, 0]]).bool(), torch.tensor([0, 1])
    ids, next_free = stepping.number_trajectories(done, current, 2)
    assert (ids.tolist(), current.tolist(), next_free) == ([[0, 0, 3, 3], [1, 2, 4, 4]], [5, 4], 6)
