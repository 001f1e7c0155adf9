"""DQN, DDPG, TD3 and SAC, composed from the dense kernels. Each follows its loss in `torchrl.objectives`."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict.utils import NestedKey
from torch import Tensor

from torchrl.data._layout import as_key
from torchrl.modules._structure import as_number, as_row
from torchrl.objectives._critics import ddpg_figures
from torchrl.objectives._fused.parts import Fields, FusedLoss, FusedNetwork
from torchrl.objectives.value import TD0Estimator
from torchrl.ops.heads import Choice, Gaussian, Squash
from torchrl.ops.lanes import Guard, Unsupported
from torchrl.ops.program import LOADABLE_DTYPES, Pass, Program


def _later(*keys: NestedKey) -> list[NestedKey]:
    return [as_key(("next", key)) for key in keys]


class _OffPolicy(FusedLoss):
    def __init__(self, loss: Any, guard: Guard) -> None:
        super().__init__(loss, guard)
        estimator = loss.value_estimator
        guard.stock(estimator, TD0Estimator)
        guard.attributes(estimator.tensor_keys)
        if estimator.average_rewards or estimator.gamma.ndim:
            raise Unsupported("the value estimator standardises rewards, or has several discounts")
        self.gamma, keys = guard.tensor(estimator.gamma, "gamma"), estimator.tensor_keys
        self.reward_key, self.terminated_key, self.done_key = _later(keys.reward, keys.terminated, keys.done)
        self.steps_key, self.weight_key, self.action_key = (
            keys.steps_to_next_obs,
            loss.tensor_keys.priority_weight,
            loss.tensor_keys.action,
        )
        self.keys += [
            self.reward_key,
            self.terminated_key,
            self.done_key,
            self.steps_key,
            self.weight_key,
            self.action_key,
        ]

    def network(self, name: str, term: str, guard: Guard) -> FusedNetwork:
        network = FusedNetwork(self.loss._networks[name], guard)
        self.keys += [*network.in_keys, *_later(*(key for key in network.in_keys if key != self.action_key))]
        self.reach.append((frozenset([term]), network.trained))
        return network

    def weights(self, program: Program, fields: Fields) -> Tensor:
        mode = self.loss.use_prioritized_weights
        is_weighted = fields.has(self.weight_key) if mode == "auto" else mode
        return program.weights(fields.scalar(self.weight_key) if is_weighted else None, self.loss.reduction == "mean")

    def target(self, program: Program, fields: Fields, next_value: Tensor, bonus: Any = None) -> Tensor:
        reward = fields.load(self.reward_key, [(1,)])
        terminated = fields.load(
            self.terminated_key if fields.has(self.terminated_key) else self.done_key, [(1,)], LOADABLE_DTYPES
        )
        steps = fields.scalar(self.steps_key) if fields.has(self.steps_key) else None
        return program.td_target(next_value, reward, terminated, self.gamma, steps, bonus)


class FusedDQN(_OffPolicy):
    def __init__(self, loss: Any, guard: Guard) -> None:
        super().__init__(loss, guard)
        self.values, keys = self.network("value_network", "loss", guard), loss.tensor_keys
        is_greedy = not self.values.head_for(Choice, self.action_key, may_explore=True).logits
        has_keys = (self.values.out_keys, self.values.head.score_key) == ([keys.action_value], keys.value)
        if not (is_greedy and has_keys) or loss.action_space == "mult_one_hot":
            raise Unsupported("the network is not a plain QValueActor with the loss's keys")

    def record(self, program: Program, fields: Fields) -> Tensor:
        network = self.values
        after = fields.input(network, _later(*network.in_keys))
        best = program.best(network.forward(program, after).output) if self.loss.double_dqn else None
        later = network.forward(program, after, target=True).output
        target = self.target(program, fields, program.pick(later, program.best(later) if best is None else best))

        if self.loss.action_space == "categorical":
            action = fields.scalar(self.action_key, [torch.int64])
        else:
            action = program.best(
                fields.load(self.action_key, [(network.outputs,)], LOADABLE_DTYPES), strictly_one_hot=True
            )
        now, d_value = network.forward(program, fields.input(network, network.in_keys)), program.rows()
        given = program.pick(now.output, action), d_value, target, self.weights(program, fields)
        error = program.regression("loss", *given, self.loss.loss_function, square_error=True)
        program.pick_backward(action, d_value, now.d_output)
        program.backward(now, network.gradients)
        return error[0, : program.size].view(*fields.batch_size, 1)


class _ActorCritic(_OffPolicy):
    """The critic reads some observations and then the action, which is therefore its last `dims` input rows."""

    def __init__(self, loss: Any, guard: Guard, critic_name: str, critic_term: str, head: type) -> None:
        super().__init__(loss, guard)
        self.actor, self.critic = (
            self.network("actor_network", "loss_actor", guard),
            self.network(critic_name, critic_term, guard),
        )
        self.critic.require_value(loss.tensor_keys.state_action_value, self.action_key, critic_name == "qvalue_network")
        self.head = self.actor.head_for(head, self.action_key, may_explore=head is Squash)
        self.dims, self.critic_term = self.head.dims, critic_term

    def act(self, program: Program, fields: Fields, *, later: bool, target: bool = False) -> tuple[Pass, Tensor]:
        """The actor's pass on this step or the next, and the critic's input there, still without an action."""
        actor_keys, critic_keys = (
            _later(*keys) if later else keys for keys in (self.actor.in_keys, self.critic.in_keys[:-1])
        )
        return self.actor.forward(program, fields.input(self.actor, actor_keys), target=target), fields.input(
            self.critic, critic_keys, self.dims
        )

    def fit_critic(
        self, program: Program, fields: Fields, target: Tensor, weight: Tensor, square_error: bool
    ) -> Tensor:
        if fields.width(self.action_key) != self.dims:
            raise Unsupported("the stored action does not fit the actor")
        now = self.critic.forward(program, fields.input(self.critic, self.critic.in_keys))
        given = now.output, now.d_output, target, weight, self.loss.loss_function
        error = program.regression(self.critic_term, *given, square_error=square_error)
        program.backward(now, self.critic.gradients)
        if isinstance(self.head, Squash):  # SAC returns nothing for each row
            fields.report("predictions", now.output)
            fields.report("target", target)
        return error[0, : program.size].view(fields.batch_size)


class FusedDDPG(_ActorCritic):
    def __init__(
        self, loss: Any, guard: Guard, critic_name: str = "value_network", critic_term: str = "loss_value"
    ) -> None:
        super().__init__(loss, guard, critic_name, critic_term, Squash)

    def perturb(self, program: Program, action: Tensor) -> None:
        """Changes the target's action."""

    def outputs(self, reported: dict[str, Tensor]) -> dict[str, Tensor]:
        return ddpg_figures(reported["predictions"][0], reported["target"][0])

    def record(self, program: Program, fields: Fields) -> Tensor:
        weight = self.weights(program, fields)
        actor, pair = self.act(program, fields, later=True, target=True)
        program.squash(self.head, actor, pair[-self.dims :])
        self.perturb(program, pair[-self.dims :])
        next_values = self.critic.forward(program, pair, target=True).output
        fields.report("next_values", next_values)
        target = self.target(program, fields, next_values)
        error = self.fit_critic(program, fields, target, weight, square_error=True)

        program.only_for("loss_actor")
        actor, pair = self.act(program, fields, later=False)
        program.squash(self.head, actor, pair[-self.dims :])
        if fields.reports and self.critic.members is not None:
            fields.report("actor_values", self.critic.forward(program, pair).output)
        critic = self.critic.forward(program, pair, first_only=True)
        program.maximise("loss_actor", critic, weight)
        program.squash_backward(self.head, actor, program.input_gradient(critic, self.dims))
        program.backward(actor, self.actor.gradients)
        return error


class FusedTD3(FusedDDPG):
    def __init__(self, loss: Any, guard: Guard) -> None:
        super().__init__(loss, guard, "qvalue_network", "loss_qvalue")
        self.bounds = as_row(loss.min_action, self.dims, guard), as_row(loss.max_action, self.dims, guard)
        if isinstance(loss.policy_noise, Tensor) or isinstance(loss.noise_clip, Tensor):
            raise Unsupported("policy_noise or noise_clip is a tensor")

    def perturb(self, program: Program, action: Tensor) -> None:
        program.smooth(action, self.loss.policy_noise, self.loss.noise_clip, *self.bounds)

    def outputs(self, reported: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            "state_action_value_actor": reported["actor_values"],
            "pred_value": reported["predictions"],
            "next_state_value": reported["next_values"].amin(0),
            "target_value": reported["target"][0],
        }


class FusedSAC(_ActorCritic):
    figures = ("alpha", "entropy")

    def __init__(self, loss: Any, guard: Guard) -> None:
        if "value_network" in loss._networks:
            raise Unsupported("the loss has a value network")
        super().__init__(loss, guard, "qvalue_network", "loss_qvalue", Gaussian)
        self.log_alpha, self.d_log_alpha = guard.tensor(loss.log_alpha, "log_alpha"), torch.zeros_like(loss.log_alpha)
        self.target_entropy = as_number(loss._target_entropy, "the target entropy", guard)
        self._target_entropy_value, self._is_clamped = (
            self.target_entropy.numpy(),
            loss.min_alpha > 0 or loss.max_alpha < math.inf,
        )
        log_alpha = loss.log_alpha
        guard.probe(lambda: log_alpha.requires_grad)
        trained = [(log_alpha, self.d_log_alpha)] if log_alpha.requires_grad else []
        self.reach.append((frozenset(["loss_alpha"]), trained))

    def before_update(self) -> None:
        if math.isnan(self._target_entropy_value):
            self.target_entropy.fill_(-self.dims)
        if self._is_clamped:
            _ = self.loss._alpha  # reading it clamps log_alpha

    def record(self, program: Program, fields: Fields) -> Tensor:
        weight = self.weights(program, fields)
        actor, pair = self.act(program, fields, later=True)
        log_prob, _ = program.sample(self.head, actor, pair[-self.dims :])
        target = self.target(
            program, fields, self.critic.forward(program, pair, target=True).output, (self.log_alpha, log_prob)
        )
        error = self.fit_critic(program, fields, target, weight, square_error=False)

        actor, pair = self.act(program, fields, later=False)
        log_prob, drawn = program.sample(self.head, actor, pair[-self.dims :])
        critic = self.critic.forward(program, pair)
        d_log_prob = program.maximise("loss_actor", critic, weight, (self.log_alpha, log_prob))
        d_action = program.input_gradient(critic, self.dims)
        program.clear(actor.d_output, self.actor.d_free_scale)
        program.sample_backward(self.head, actor, drawn, d_action, d_log_prob, self.actor.d_free_scale)
        program.backward(actor, self.actor.gradients)
        program.temperature((self.log_alpha, log_prob), self.target_entropy, weight, self.d_log_alpha)
        return error
