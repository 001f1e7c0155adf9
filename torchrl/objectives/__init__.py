"""Losses and target updaters."""

from torchrl.objectives.a2c import A2CLoss
from torchrl.objectives.common import LossModule
from torchrl.objectives.ddpg import DDPGLoss
from torchrl.objectives.dqn import DQNLoss
from torchrl.objectives.ppo import ClipPPOLoss, KLPENPPOLoss, PPOLoss
from torchrl.objectives.sac import SACLoss
from torchrl.objectives.td3 import TD3Loss
from torchrl.objectives.utils import (
    HardUpdate,
    SoftUpdate,
    TargetNetUpdater,
    ValueEstimators,
    default_value_kwargs,
    distance_loss,
    group_optimizers,
    hold_out_net,
)

__all__ = [
    "A2CLoss",
    "ClipPPOLoss",
    "DDPGLoss",
    "DQNLoss",
    "HardUpdate",
    "KLPENPPOLoss",
    "LossModule",
    "PPOLoss",
    "SACLoss",
    "SoftUpdate",
    "TD3Loss",
    "TargetNetUpdater",
    "ValueEstimators",
    "default_value_kwargs",
    "distance_loss",
    "group_optimizers",
    "hold_out_net",
]
