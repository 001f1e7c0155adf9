"""A user's own call of a stock off-policy loss, as one autograd node for each term, against the general lane."""

import copy
import pickle
import weakref

import pytest
import torch
from lane_fixtures import LOSSES, Nets, general_lane
from tensordict import TensorDict
from torch.testing import assert_close

import torchrl
from torchrl.objectives import SoftUpdate

pytestmark = pytest.mark.lanes
OFF_POLICY = [case for case in LOSSES if case[0] != "ppo"]


def called(loss, batch):
    """The outputs, the terms that take gradients, and the batch as the loss left it."""
    torch.manual_seed(1)
    output = loss(written := batch.clone())
    in_order = {(position, name): value for position, (name, value) in enumerate(output.items())}
    return in_order, [value for _, value in sorted(output.items()) if value.requires_grad], written.to_dict()


def assert_lanes_agree(results, loss):
    fast = results()
    assert torchrl.explain(loss).lane == "fused terms"
    with general_lane():
        assert_close(fast, results(), atol=2e-5, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize(("name", "kind", "options"), OFF_POLICY)
def test_outputs_and_each_terms_gradients_match(name, kind, options):
    nets = Nets()
    loss, batch = nets.loss(name, kind, **options), nets.batch(kind, (4, 9), weighted=True, n_step=True)

    def results():
        output, terms, written = called(loss, batch)
        random_state = torch.get_rng_state()
        loss(nets.batch(kind, (4, 9), weighted=True, n_step=True))  # must not disturb the first call's results
        parameters = list(loss.parameters())
        gradients = [torch.autograd.grad(-2.5 * term, parameters, allow_unused=True) for term in terms]
        return output, written, gradients, random_state

    assert_lanes_agree(results, loss)
    assert "_Term" in type(called(loss, batch)[1][0].grad_fn).__name__


@pytest.mark.parametrize(("name", "kind", "options"), OFF_POLICY)
def test_second_derivatives_match(name, kind, options):
    nets = Nets()
    loss, batch = nets.loss(name, kind, **options), nets.batch(kind)

    def results():
        parameters = list(loss.parameters())
        first = torch.autograd.grad(sum(called(loss, batch)[1]) ** 2, parameters, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first).log(), parameters)
        return first, second, torch.get_rng_state()

    assert_lanes_agree(results, loss)


def test_a_second_derivative_after_a_change_is_refused():
    nets = Nets()
    loss = nets.loss("sac", "tanh_normal")
    term = loss(nets.batch("tanh_normal"))["loss_qvalue"]
    SoftUpdate(loss, tau=0.5).step()
    with pytest.raises(RuntimeError, match="loss_qvalue cannot be differentiated"):
        torch.autograd.grad(term, list(loss.qvalue_network_params.parameters()), create_graph=True)


def test_terms_may_be_changed_in_place_and_gradients_accumulate():
    nets = Nets()
    loss, batch = nets.loss("sac", "tanh_normal"), nets.batch("tanh_normal")

    def results():
        loss.zero_grad()
        for _ in range(2):
            total, *others = called(loss, batch)[1]
            total += sum(others)
            total.backward(retain_graph=True)
            total.backward()
        return [parameter.grad for parameter in loss.parameters()]

    assert_lanes_agree(results, loss)


def test_a_nan_gives_what_the_general_lane_does():
    nets = Nets()
    loss, batch = nets.loss("sac", "tanh_normal"), nets.batch("tanh_normal")
    batch["next", "reward"][3] = torch.nan
    assert_lanes_agree(lambda: called(loss, batch)[::2], loss)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loss: pickle.loads(pickle.dumps(loss))])
def test_a_copy_uses_its_own_parameters(duplicate):
    nets = Nets()
    original, batch = nets.loss("dqn", "q_one_hot"), nets.batch("q_one_hot")
    original(batch)
    loss = duplicate(original)
    for parameter in loss.parameters():
        parameter.data.mul_(2)
    assert_lanes_agree(lambda: called(loss, batch)[0], loss)


def test_a_setting_that_changes_at_every_call_is_followed_without_rebuilding():
    nets = Nets()
    loss, batch = nets.loss("td3", "tanh"), nets.batch("tanh")
    other = copy.deepcopy(loss)
    for step in range(8):
        loss.policy_noise = other.policy_noise = step / 10
        fast = called(loss, batch)[0]
        with general_lane():
            assert_close(fast, called(other, batch)[0])
    assert torchrl.explain(loss).obstacles == ("no fused terms: the loss or its networks change at every call",)


def test_a_kept_term_lets_go_of_its_batch():
    nets = Nets()
    batch = nets.batch("q_one_hot")
    term, observation = nets.loss("dqn", "q_one_hot")(batch)["loss"], weakref.ref(batch["observation"])
    term.backward()
    del batch
    assert observation() is None


@pytest.mark.parametrize("row", [[0, 0, 0], [1, 0, 1]])
def test_actions_that_are_not_one_hot(row):
    nets = Nets()
    loss, batch = nets.loss("dqn", "q_one_hot"), nets.batch("q_one_hot")
    batch["action"][4] = torch.tensor(row)
    assert_lanes_agree(lambda: called(loss, batch)[0], loss)


def test_a_target_actor_keeps_its_own_bounds():
    nets = Nets()
    loss, batch = nets.loss("ddpg", "tanh", delay_actor=True), nets.batch("tanh")
    loss(batch)
    loss.actor_network[-1].action_high.fill_(0.1)
    fast = called(loss, batch)[0]
    with general_lane():
        assert_close(fast, called(loss, batch)[0])


def by_functional_call(loss, tensors, batch):
    return torch.func.functional_call(loss, tensors, (batch,))


def by_to_module(loss, tensors, batch):
    with TensorDict({tuple(name.split(".")): tensor for name, tensor in tensors.items()}).to_module(loss):
        return loss(batch)


@pytest.mark.parametrize("call_with", [by_functional_call, by_to_module])
@pytest.mark.parametrize("are_leaves", [False, True])
@pytest.mark.parametrize(("name", "kind"), [("dqn", "q_one_hot"), ("sac", "tanh_normal")])
def test_swapped_parameters_are_used(name, kind, are_leaves, call_with):
    nets = Nets()
    loss, batch = nets.loss(name, kind), nets.batch(kind)
    own = list(loss.parameters())
    before, doubled = called(loss, batch)[0], copy.deepcopy(loss)
    for parameter in doubled.parameters():
        parameter.data.mul_(2)
    given = {name: 2 * parameter for name, parameter in loss.named_parameters()}
    given = {name: torch.nn.Parameter(tensor) for name, tensor in given.items()} if are_leaves else given
    output, terms, _ = called(lambda batch: call_with(loss, given, batch), batch)
    expected, expected_terms, _ = called(doubled, batch)
    assert_close(output, expected)
    gradients = torch.autograd.grad(sum(terms), list(given.values()))
    assert_close(gradients, torch.autograd.grad(sum(expected_terms), list(doubled.parameters())), atol=2e-5, rtol=1e-4)
    assert_close(called(loss, batch)[0], before)
    assert list(map(id, loss.parameters())) == list(map(id, own))
