"""Fused updates against the general lane."""

import copy
import warnings

import pytest
import torch
from lane_fixtures import LOSSES, Nets, general_lane, using_instructions, using_threads
from torch import nn, optim
from torch.testing import assert_close

import torchrl
from torchrl.modules import ValueOperator
from torchrl.objectives import ClipPPOLoss, HardUpdate, SACLoss, SoftUpdate
from torchrl.ops._extension import native
from torchrl.trainers import Learner, OptimizerStep

pytestmark = pytest.mark.lanes


def make_learner(loss, name):
    """Between them, these use every option of an optimiser step."""
    if name == "ppo":
        return Learner(loss, OptimizerStep(optim.AdamW(loss.parameters(), 1e-3, weight_decay=0.1), max_grad_norm=0.3))
    if name == "dqn":
        adam = optim.Adam(loss.parameters(), 1e-3, betas=(0.8, 0.99), eps=1e-5, weight_decay=0.01)
        return Learner(loss, adam, HardUpdate(loss, value_network_update_interval=7))
    if name == "td3":
        critics = OptimizerStep(optim.Adam(loss.qvalue_network_params.parameters(), 1e-3), "loss_qvalue", 0.5)
        actor = OptimizerStep(optim.Adam(loss.actor_network.parameters(), 2e-3), "loss_actor", every=2)
        return Learner(loss, [critics, actor], SoftUpdate(loss, tau=0.1), target_every=2)
    first, *others = loss.parameters()
    return Learner(
        loss, optim.Adam([{"params": [first], "lr": 3e-3}, {"params": others}], 1e-3), SoftUpdate(loss, tau=0.05)
    )


def twins(nets, name, kind, **options):
    loss = nets.loss(name, kind, **options)
    return make_learner(loss, name), make_learner(copy.deepcopy(loss), name)


def state_of(learner):
    state = learner.state_dict()
    return state["loss"], [optimizer["state"] for optimizer in state["optimizers"]]


def update_both(fused, general, batch, fed_noise, lane="fused update", tolerance=1e-4):
    batches = batch.clone(), batch.clone()
    position = fed_noise.position()
    metrics = fused.update(batches[0])
    fed_noise.rewind(position)
    with general_lane():
        expected = general.update(batches[1])
    assert (torchrl.explain(fused).lane == "fused update") == (lane == "fused update"), torchrl.explain(fused)
    assert metrics == pytest.approx(expected, rel=tolerance, abs=tolerance)
    assert_close(batches[0].to_dict(), batches[1].to_dict(), atol=10 * tolerance, rtol=10 * tolerance, equal_nan=True)


@pytest.mark.parametrize(("name", "kind", "options"), LOSSES)
def test_100_updates_match_the_general_lane(name, kind, options, fed_noise):
    nets = Nets()
    fused, general = twins(nets, name, kind, **options)
    for update in range(100):
        extras = {"weighted": update % 3 == 1, "n_step": update % 2 == 1}
        update_both(fused, general, nets.batch(kind, **extras), fed_noise)
    assert_close(state_of(fused), state_of(general), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("instructions", native.supported_instruction_sets())
@pytest.mark.parametrize(
    ("nets", "shape"),
    [
        (Nets(1, 1, (), nn.ReLU), (1,)),
        (Nets(17, 6, (33, 64, 5), nn.ReLU), (4, 25)),
        (Nets(40, 2, (70,), nn.ELU), (2,)),
        (Nets(3, 19, (9, 9), nn.SiLU), (129,)),
    ],
)
@pytest.mark.parametrize(("name", "kind", "options"), [LOSSES[i] for i in (1, 4, 5, 8, 12)])
def test_other_sizes_and_instruction_sets(name, kind, options, nets, shape, instructions, fed_noise):
    fused, general = twins(nets, name, kind, **options)
    with using_instructions(instructions):
        for _ in range(2):
            update_both(fused, general, nets.batch(kind, shape, weighted=True), fed_noise, tolerance=3e-4)
    # The moments are the gradients themselves, which Adam's first steps would hide by normalising them.
    assert_close(state_of(fused)[1], state_of(general)[1], atol=1e-5, rtol=2e-3)


def test_results_do_not_depend_on_the_thread_count(fed_noise):
    nets = Nets(17, 6, (200, 200), nn.ReLU)
    learners, batch = twins(nets, "sac", "tanh_normal"), nets.batch("tanh_normal", (130,))
    for threads, learner in zip((1, 3), learners, strict=True):
        fed_noise.rewind()
        with using_threads(threads):
            learner.update(batch)
            learner.update(batch)
    assert_close(*map(state_of, learners), atol=0, rtol=0)


def test_schedulers_settings_and_checkpoints_keep_working(fed_noise):
    nets = Nets()
    learners = twins(nets, "ppo", "one_hot")
    schedulers = [optim.lr_scheduler.ExponentialLR(learner.steps[0].optimizer, 0.5) for learner in learners]
    for update in range(6):
        update_both(*learners, nets.batch("one_hot"), fed_noise)
        for learner, scheduler in zip(learners, schedulers, strict=True):
            with warnings.catch_warnings(action="error"):
                scheduler.step()
            learner.loss.clip_epsilon.mul_(0.5)
            learner.loss.normalize_advantage = update % 2 == 0
            if update == 3:
                learner.load_state_dict(copy.deepcopy(learner.state_dict()))
    assert_close(*map(state_of, learners), atol=1e-6, rtol=1e-3)


def actor_mlp(learner):
    return learner.loss.actor_network[0].module[0]


def replace_parameter_memory(learner):
    for parameter in learner.loss.parameters():
        parameter.data = parameter.data * 0.5


CHANGES = {
    "forward hook": (lambda it: actor_mlp(it)[0].register_forward_hook(lambda m, i, o: o * 2), "hook"),
    "loss hook": (lambda it: it.loss.register_forward_hook(lambda m, i, o: o * 2), "hook"),
    "gradient hook": (lambda it: actor_mlp(it)[0].weight.register_hook(lambda g: -g), "hook"),
    "optimiser hook": (lambda it: it.steps[0].optimizer.register_step_pre_hook(lambda *_: None), "hook"),
    "patched method": (lambda it: setattr(actor_mlp(it)[1], "forward", torch.sin), "replaced"),
    "other activation": (lambda it: actor_mlp(it).__setitem__(1, nn.GELU()), "GELU"),
    "frozen layer": (lambda it: actor_mlp(it)[0].requires_grad_(False), "frozen"),
    "maximize": (lambda it: it.steps[0].optimizer.param_groups[1].update(maximize=True), "maximize"),
    "estimator": (lambda it: it.loss.make_value_estimator(torchrl.objectives.ValueEstimators.TD1), "TD0"),
    "supported activation": (lambda it: actor_mlp(it).__setitem__(1, nn.SiLU()), None),
    "discount": (lambda it: it.loss.make_value_estimator(gamma=0.3), None),
    "distance": (lambda it: setattr(it.loss, "loss_function", "l1"), None),
    "bounds": (lambda it: it.loss.actor_network[-1].distribution_kwargs.update(low=-5.0, high=5.0), None),
    "key": (lambda it: it.loss.set_keys(priority_weight="action_log_prob", priority=("a", "b")), None),
    "memory": (replace_parameter_memory, None),
    "shared memory": (lambda it: [p.share_memory_() for p in it.loss.parameters()], None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_updates_is_followed(change, fed_noise):
    nets, (apply, obstacle) = Nets(), CHANGES[change]
    learners = twins(nets, "sac", "tanh_normal")
    update_both(*learners, nets.batch("tanh_normal"), fed_noise)
    for learner in learners:
        apply(learner)
    batch = nets.batch("tanh_normal")
    batch["action_log_prob"].abs_()
    update_both(*learners, batch, fed_noise, lane="general" if obstacle else "fused update")
    assert obstacle is None or obstacle in torchrl.explain(learners[0]).obstacles[0]
    assert_close(*map(state_of, learners), atol=1e-5, rtol=1e-3)


def test_what_cannot_be_fused_says_why():
    class Doubled(SACLoss):
        def actor_loss(self, tensordict):
            loss, figures = super().actor_loss(tensordict)
            return 2 * loss, figures

    nets = Nets()
    actor, sac = nets.actor("one_hot", return_log_prob=True), nets.loss("sac", "tanh_normal")
    dropout = ValueOperator(nn.Sequential(nn.Linear(5, 4), nn.Dropout(0.5), nn.Linear(4, 1)))
    shared = ValueOperator(nn.Sequential(actor[0].module[0], nn.Linear(16, 1)))
    cases = {
        "overrides actor_loss": make_learner(Doubled(nets.actor("tanh_normal"), nets.critic()), "sac"),
        "dropout": make_learner(ClipPPOLoss(actor, dropout), "ppo"),
        "share": make_learner(ClipPPOLoss(actor, shared), "ppo"),
        "SGD": Learner(sac, optim.SGD(sac.parameters(), 0.1)),
        "float32": make_learner(nets.loss("sac", "tanh_normal").double(), "sac"),
        "only some": Learner(
            ppo := nets.loss("ppo", "one_hot"), OptimizerStep(optim.Adam(ppo.parameters()), "loss_objective")
        ),
    }
    for reason, learner in cases.items():
        assert reason in torchrl.explain(learner).obstacles[0]
    with general_lane():
        assert "TORCHRL_FAST=0" in str(torchrl.explain(make_learner(sac, "sac")))


def test_each_batch_is_checked(fed_noise):
    nets = Nets()
    learners = twins(nets, "sac", "tanh_normal")
    masked, differentiable, strided = (nets.batch("tanh_normal") for _ in range(3))
    masked["collector", "mask"] = torch.arange(37) < 20
    differentiable["observation"].requires_grad_()
    for batch in (masked, differentiable):
        update_both(*learners, batch, fed_noise, lane="general")
    update_both(*learners, strided[::2], fed_noise)
    assert_close(*map(state_of, learners), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("name", "kind", "options"), [LOSSES[i] for i in (0, 2, 4, 5)])
def test_a_terminal_nan_observation_is_harmless(name, kind, options):
    nets = Nets()
    learner, batch = make_learner(nets.loss(name, kind, **options), name), nets.batch(kind)
    batch["next", "observation"][batch["next", "terminated"][:, 0]] = torch.nan
    learner.update(batch)
    learner.update(batch)
    assert torchrl.explain(learner).lane == "fused update"
    assert all(parameter.isfinite().all() for parameter in learner.loss.parameters())


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        (("next", "reward"), torch.full((37, 1), torch.nan), FloatingPointError, "loss is nan"),
        ("observation", torch.full((37, 5), torch.nan), FloatingPointError, "loss is nan"),
        (("next", "observation"), torch.full((37, 5), torch.nan), FloatingPointError, "loss is nan"),
        ("action", torch.full((37,), 3), (IndexError, RuntimeError, ValueError), "3"),
        ("observation", torch.zeros(37, 4), (RuntimeError, ValueError), "observation"),
        (("next", "reward"), None, KeyError, "reward"),
    ],
)
def test_a_bad_batch_raises_and_changes_nothing(key, value, error, message):
    nets = Nets(activation=nn.ReLU)
    learner, batch = make_learner(nets.loss("dqn", "q_categorical"), "dqn"), nets.batch("q_categorical")
    learner.update(batch.clone())
    before = copy.deepcopy(state_of(learner))
    with pytest.raises(error, match=message):
        learner.update(batch.exclude(key) if value is None else batch.set(key, value))
    assert_close(state_of(learner), before, atol=0, rtol=0)
    assert learner.updates == 1


def test_autograd_notices_a_fused_update():
    nets = Nets()
    learner = make_learner(nets.loss("ppo", "one_hot"), "ppo")
    pending = learner.loss.critic_network(nets.batch("one_hot"))["state_value"].sum()
    learner.update(nets.batch("one_hot"))
    with pytest.raises(RuntimeError, match="inplace"):
        pending.backward()
