"""Small networks, batches and losses for the tests of modules and objectives."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from torchrl.data import Bounded, OneHot
from torchrl.modules import (
    MLP,
    Actor,
    ActorValueOperator,
    IndependentNormal,
    NormalParamExtractor,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import A2CLoss, ClipPPOLoss, DDPGLoss, DQNLoss, KLPENPPOLoss, PPOLoss, SACLoss, TD3Loss


def column(*values):
    return torch.tensor(values).unsqueeze(-1)


def close(actual, expected, tolerance=1e-4):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.detach().flatten(), expected.flatten(), atol=tolerance, rtol=tolerance)


def linear(weight, bias=None):
    weight = torch.tensor(weight, dtype=torch.float32)
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": weight, "bias": torch.tensor(bias or [0.0] * len(weight))})
    return layer


def mlp(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[5])


def gaussian_actor(distribution=TanhNormal, reads="observation", writes="action"):
    network = TensorDictModule(nn.Sequential(mlp(4, 4), NormalParamExtractor()), [reads], ["loc", "scale"])
    return ProbabilisticActor(
        network, ["loc", "scale"], [writes], distribution_class=distribution, return_log_prob=True
    )


def q_critic():
    return ValueOperator(mlp(6, 1), ["observation", "action"])


def v_critic(reads="observation"):
    return ValueOperator(mlp(4, 1), [reads])


def actor_and_value_on_a_trunk():
    trunk = TensorDictModule(mlp(4, 4), ["observation"], ["hidden"])
    return ActorValueOperator(trunk, gaussian_actor(IndependentNormal, "hidden"), v_critic("hidden"))


OFF_POLICY = {
    "dqn": lambda **kwargs: DQNLoss(QValueActor(mlp(4, 2), spec=OneHot(2)), **kwargs),
    "ddpg": lambda **kwargs: DDPGLoss(Actor(mlp(4, 2)), q_critic(), **kwargs),
    "td3": lambda **kwargs: TD3Loss(Actor(mlp(4, 2)), q_critic(), action_spec=Bounded(-1, 1, (2,)), **kwargs),
    "sac": lambda **kwargs: SACLoss(gaussian_actor(), q_critic(), **kwargs),
    "sac_with_value": lambda **kwargs: SACLoss(gaussian_actor(), q_critic(), v_critic(), **kwargs),
}
ON_POLICY = {
    name: lambda cls=cls, **kwargs: cls(gaussian_actor(), v_critic(), **kwargs)
    for name, cls in {"a2c": A2CLoss, "ppo": PPOLoss, "clip_ppo": ClipPPOLoss, "kl_ppo": KLPENPPOLoss}.items()
}
LOSSES = OFF_POLICY | ON_POLICY


def batch_for(name, size=6):
    """Transitions for `LOSSES[name]`. Row 1 is terminated, and row 3 truncated."""
    rows = torch.arange(size).unsqueeze(-1)
    after = {"observation": torch.randn(size, 4), "reward": torch.randn(size, 1)}
    after |= {"terminated": rows == 1, "done": (rows == 1) | (rows == 3)}
    action = nn.functional.one_hot(torch.randint(2, (size,)), 2) if name == "dqn" else torch.randn(size, 2).tanh()
    batch = TensorDict({"observation": torch.randn(size, 4), "action": action, "next": after}, [size])
    if name in ON_POLICY:
        old = {"action_log_prob": torch.randn(size) - 1, "loc": torch.randn(size, 2), "scale": torch.ones(size, 2)}
        batch.update({**old, "advantage": torch.randn(size, 1), "value_target": torch.randn(size, 1)})
    return batch


def terms(output):
    return {key: value for key, value in output.items() if key.startswith("loss")}


def reached(term, module):
    """The names of the parameters of `module` that `term` gives a gradient to."""
    parameters = dict(module.named_parameters())
    gradients = torch.autograd.grad(term, list(parameters.values()), retain_graph=True, allow_unused=True)
    return {name for name, grad in zip(parameters, gradients, strict=True) if grad is not None and grad.any()}
