"""Environments: the base class, wrappers, batches and transforms."""

from torchrl._aliases import old_names
from torchrl.envs.batched import SerialEnv
from torchrl.envs.common import EnvBase
from torchrl.envs.libs.gym import GymEnv, GymWrapper, set_gym_backend
from torchrl.envs.native import NativeEnv
from torchrl.envs.transformed import TransformedEnv
from torchrl.envs.utils import ExplorationType, check_env_specs, exploration_type, set_exploration_type, step_mdp
from torchrl.transforms import (
    CatFrames,
    CatTensors,
    ClipTransform,
    Compose,
    DoubleToFloat,
    DTypeCastTransform,
    ExcludeTransform,
    FlattenObservation,
    InitTracker,
    ObservationNorm,
    RandomCropTensorDict,
    RewardScaling,
    RewardSum,
    SignTransform,
    StepCounter,
    TensorDictPrimer,
    Transform,
    UnsqueezeTransform,
    VecNorm,
)

__all__ = [
    "CatFrames",
    "CatTensors",
    "ClipTransform",
    "Compose",
    "DTypeCastTransform",
    "DoubleToFloat",
    "EnvBase",
    "ExcludeTransform",
    "ExplorationType",
    "FlattenObservation",
    "GymEnv",
    "GymWrapper",
    "InitTracker",
    "NativeEnv",
    "ObservationNorm",
    "RandomCropTensorDict",
    "RewardScaling",
    "RewardSum",
    "SerialEnv",
    "SignTransform",
    "StepCounter",
    "TensorDictPrimer",
    "Transform",
    "TransformedEnv",
    "UnsqueezeTransform",
    "VecNorm",
    "check_env_specs",
    "exploration_type",
    "set_exploration_type",
    "set_gym_backend",
    "step_mdp",
]

__getattr__ = old_names(__name__)
