"""A user's own loss call, with its MLPs on the dense kernels, against the general lane."""

import copy

import pytest
import torch
from lane_fixtures import LOSSES, Nets, general_lane
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

import torchrl
from torchrl.modules import ActorValueOperator, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss, SoftUpdate

pytestmark = pytest.mark.lanes


def assert_lanes_agree(loss, batch, fed_noise):
    def results():
        fed_noise.rewind()
        output = loss(written := batch.clone())
        total = sum(value for key, value in output.items() if key.startswith("loss"))
        return output.to_dict(), written.to_dict(), torch.autograd.grad(total, list(loss.parameters()))

    fast = results()
    with general_lane():
        assert_close(fast, results(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("name", "kind", "options"), LOSSES)
def test_values_and_gradients_match(name, kind, options, fed_noise, monkeypatch):
    monkeypatch.setattr("torchrl.objectives._fused.terms._MOST_WORK", 0)
    nets = Nets()
    loss = nets.loss(name, kind, **options)
    assert_lanes_agree(loss, nets.batch(kind, (4, 9), weighted=True, n_step=name != "ppo"), fed_noise)
    assert torchrl.explain(loss).lane == "native MLPs"
    assert all(obstacle.startswith("no fused terms") for obstacle in torchrl.explain(loss).obstacles)


@pytest.mark.parametrize("separate_losses", [False, True])
def test_a_shared_trunk(separate_losses, fed_noise):
    trunk = TensorDictModule(nn.Sequential(nn.Linear(5, 8), nn.ReLU()), ["observation"], ["hidden"])
    logits = TensorDictModule(nn.Linear(8, 3), ["hidden"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True)
    both = ActorValueOperator(trunk, actor, ValueOperator(nn.Linear(8, 1), ["hidden"]))
    loss = ClipPPOLoss(both.get_policy_operator(), both.get_value_operator(), separate_losses=separate_losses)
    assert_lanes_agree(loss, Nets().batch("one_hot"), fed_noise)
    assert not torchrl.explain(loss).obstacles


def test_a_hook_added_later_is_called(fed_noise):
    nets, calls = Nets(), []
    loss = nets.loss("sac", "tanh_normal")
    assert_lanes_agree(loss, nets.batch("tanh_normal"), fed_noise)
    loss.qvalue_network.module[0].register_forward_hook(lambda *_: calls.append(1))
    loss(nets.batch("tanh_normal"))
    assert len(calls) == 6  # two critics: on the stored action, on the actor's, and as targets
    assert torchrl.explain(loss).obstacles == ("no native MLP for qvalue_network: Linear has a hook",)


@pytest.mark.parametrize("tau", [0.005, 0.7, 1.0])
def test_soft_updates_match(tau):
    losses = [loss := Nets().loss("td3", "tanh"), copy.deepcopy(loss)]
    updaters = [SoftUpdate(loss, tau=tau) for loss in losses]
    for loss in losses:
        for parameter in loss.parameters():
            parameter.data.mul_(3)
    updaters[0].step()
    with general_lane():
        updaters[1].step()
    assert_close(losses[0].state_dict(), losses[1].state_dict())
