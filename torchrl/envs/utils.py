"""Functions that work on envs and their data."""

from torchrl._aliases import old_names
from torchrl.data._layout import sibling as _replace_last  # noqa: F401
from torchrl.envs._mdp import step_mdp
from torchrl.envs._spec_check import check_env_specs
from torchrl.modules import RandomPolicy
from torchrl.modules.exploration_type import ExplorationType, exploration_type, set_exploration_type

__all__ = ["ExplorationType", "RandomPolicy", "check_env_specs", "exploration_type", "set_exploration_type", "step_mdp"]

__getattr__ = old_names(__name__)
