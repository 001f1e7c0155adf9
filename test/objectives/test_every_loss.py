"""What holds for all losses."""

import copy
import pickle

import pytest
import torch
from loss_fixtures import LOSSES, OFF_POLICY, batch_for, close, reached, terms

every_loss = pytest.mark.parametrize("name", LOSSES)
off_policy = pytest.mark.parametrize("name", OFF_POLICY)

POLICY_GRADIENT = {"loss_objective": "actor", "loss_entropy": "actor", "loss_critic": "critic"}
SAC = {"loss_actor": "actor", "loss_qvalue": "qvalue", "loss_alpha": "log"}
TRAINS = {
    "dqn": {"loss": "value"},
    "ddpg": {"loss_actor": "actor", "loss_value": "value"},
    "td3": {"loss_actor": "actor", "loss_qvalue": "qvalue"},
    "sac": SAC,
    "sac_with_value": SAC | {"loss_value": "value"},
}


@pytest.fixture
def run(fed_noise):
    """Calls a loss with the same noise, and the same KL penalty, each time."""

    def call(loss, batch):
        fed_noise.rewind()
        getattr(loss, "reset", lambda: None)()
        return loss(batch.copy())

    return call


def assert_same_terms(actual, expected):
    assert terms(actual).keys() == terms(expected).keys()
    for key, term in terms(expected).items():
        close(actual[key], term.detach())


@every_loss
def test_each_term_trains_one_network_and_all_of_it(name):
    loss = LOSSES[name]()
    output, trains = loss(batch_for(name)), TRAINS.get(name, POLICY_GRADIENT)
    assert output.batch_size == () and terms(output).keys() == trains.keys()
    assert set(loss.out_keys) <= set(output.keys())
    for key, term in terms(output).items():
        assert term.shape == ()
        assert reached(term, loss) == {n for n, _ in loss.named_parameters() if n.startswith(trains[key])}


@every_loss
def test_the_batch_gains_only_td_error(name):
    batch = batch_for(name).exclude("advantage", "value_target")
    before = batch.clone()
    LOSSES[name]()(batch)
    if name in OFF_POLICY:
        error = batch.pop("td_error")
        assert error.shape == ((6, 1) if name == "dqn" else (6,)) and not error.requires_grad
    assert set(batch.keys(True, True)) == set(before.keys(True, True)) and (batch == before).all()


@every_loss
def test_a_terminal_state_may_hold_nan(name, run):
    loss, batch = LOSSES[name](), batch_for(name).exclude("advantage", "value_target")
    expected = run(loss, batch)
    batch["next", "observation"][1] = torch.nan
    output = run(loss, batch)
    assert_same_terms(output, expected)
    sum(terms(output).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in loss.parameters())


@off_policy
def test_a_truncated_row_bootstraps_and_a_terminated_one_does_not(name, run):
    loss, batch = LOSSES[name](reduction="none"), batch_for(name)
    key = {"dqn": "loss", "ddpg": "loss_value"}.get(name, "loss_qvalue")
    before = run(loss, batch)[key]
    batch["next", "observation"] = batch["next", "observation"] + 1
    assert (run(loss, batch)[key] == before).tolist() == [False, True, False, False, False, False]


@every_loss
def test_done_stands_in_for_a_missing_terminated(name, run):
    loss, batch = LOSSES[name](), batch_for(name).exclude("advantage", "value_target")
    batch["next", "terminated"] = batch["next", "done"]
    assert_same_terms(run(loss, batch.exclude(("next", "terminated"))), run(loss, batch))


@every_loss
def test_reductions_and_padding(name, run):
    loss, batch = LOSSES[name](reduction="none"), batch_for(name)
    rows = terms(run(loss, batch))
    padded = torch.cat([batch[:4], torch.zeros_like(batch[4:])]).set(("collector", "mask"), torch.arange(6) < 4)
    for reduction, reduce in (("mean", torch.mean), ("sum", torch.sum)):
        loss.reduction = reduction
        assert_same_terms(run(loss, batch), {key: reduce(term) for key, term in rows.items()})
        output = run(loss, padded)
        assert_same_terms(output, {key: reduce(term[:4]) for key, term in rows.items()})
    assert all(term.shape == (6,) for term in rows.values())
    sum(terms(output).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in loss.parameters())


@off_policy
def test_importance_weights_apply_to_every_term(name, run):
    loss, batch, weights = LOSSES[name](reduction="none"), batch_for(name), torch.rand(6)
    rows = terms(run(loss, batch))
    batch["priority_weight"], loss.reduction = weights, "mean"
    assert_same_terms(run(loss, batch), {key: term @ weights / weights.sum() for key, term in rows.items()})
    loss.use_prioritized_weights = False
    assert_same_terms(run(loss, batch), {key: term.mean() for key, term in rows.items()})
    with pytest.raises(KeyError, match="priority_weight"):
        LOSSES[name](use_prioritized_weights=True)(batch_for(name))


@off_policy
def test_an_n_step_row_is_discounted_by_that_power(name, run):
    loss, batch = LOSSES[name](), batch_for(name)
    expected = run(loss.make_value_estimator(gamma=0.125), batch)
    batch["steps_to_next_obs"] = torch.full((6,), 3)
    assert_same_terms(run(loss.make_value_estimator(gamma=0.5), batch), expected)


@every_loss
def test_two_batch_dimensions(name, run):
    loss, batch = LOSSES[name](), batch_for(name)
    assert_same_terms(run(loss, batch.reshape(2, 3)), run(loss, batch))


@every_loss
def test_nested_keys(name, run):
    loss, batch = LOSSES[name](), batch_for(name).exclude("advantage", "value_target")
    expected = run(loss, batch)
    for key in ("reward", "done", "terminated"):
        batch.rename_key_(("next", key), ("next", "team", key))
        loss.set_keys(**{key: ("team", key)})
    assert_same_terms(run(loss, batch), expected)
    assert_same_terms(run(loss.make_value_estimator(), batch), expected)
    with pytest.raises(KeyError, match="Did you mean 'reward'"):
        loss.set_keys(rewards="x")


@every_loss
def test_copies_compute_the_same_and_share_nothing(name, run):
    loss, batch = LOSSES[name](), batch_for(name)
    expected, loaded = run(loss, batch), LOSSES[name]()
    loaded.load_state_dict(loss.state_dict())
    copies = [loaded, copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))]
    for parameter in loss.parameters():
        parameter.data.zero_()
    for other in copies:
        output = run(other, batch)
        assert_same_terms(output, expected)
        assert reached(sum(terms(output).values()), other) == set(dict(other.named_parameters()))
        policy = other.value_network if name == "dqn" else other.actor_network
        assert set(policy.parameters()) <= set(other.parameters())


@every_loss
def test_float64(name, run):
    loss, batch = LOSSES[name](), batch_for(name).exclude("advantage", "value_target")
    expected = run(loss, batch)
    output = run(loss.to(torch.float64), batch.apply(lambda x: x.double() if x.is_floating_point() else x))
    assert_same_terms(output, expected)
    assert all(term.dtype is torch.float64 for term in terms(output).values())
    assert reached(sum(terms(output).values()), loss) == set(dict(loss.named_parameters()))


@every_loss
def test_tensors_in_place_of_a_tensordict(name, run, fed_noise):
    loss, batch = LOSSES[name](), batch_for(name).exclude("advantage", "value_target")
    expected = run(loss, batch)
    fed_noise.rewind()
    getattr(loss, "reset", lambda: None)()
    values = loss(**{key if isinstance(key, str) else "_".join(key): batch[key] for key in loss.in_keys})
    assert_same_terms(dict(zip(loss.out_keys, values if name != "dqn" else [values], strict=True)), expected)


@every_loss
@pytest.mark.parametrize("key", ["observation", "action", ("next", "observation"), ("next", "reward")], ids=str)
def test_a_missing_key_is_named(name, key):
    batch = batch_for(name).exclude("advantage", "value_target", key)
    with pytest.raises(KeyError, match=key if isinstance(key, str) else f"'next', '{key[1]}'"):
        LOSSES[name]()(batch)
    assert "td_error" not in batch


@every_loss
@pytest.mark.parametrize(
    ("key", "spoil", "named"),
    [
        (("next", "reward"), lambda x: x.squeeze(-1), r"'reward': \[6\]"),
        (("next", "terminated"), lambda x: x.squeeze(-1), r"\[6\]"),
        ("action", lambda x: x[:, 0], r"action.*\[6\]"),
        ("observation", lambda x: x[:, :3], r"'observation'.*\[6, 3\]"),
        ("observation", lambda x: x.double(), "'observation'.*float64"),
    ],
)
def test_a_wrong_shape_or_dtype_is_named(name, key, spoil, named):
    batch = batch_for(name).exclude("advantage", "value_target")
    batch[key] = spoil(batch[key])
    with pytest.raises((ValueError, RuntimeError), match=named):
        LOSSES[name]()(batch)
    assert "td_error" not in batch
