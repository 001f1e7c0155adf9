"""The renameable keys of losses and value estimators."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from tensordict.nn import composite_lp_aggregate
from tensordict.utils import NestedKey

from torchrl._checks import suggestion
from torchrl.data._layout import as_key

# Padding, importance weights and n-step discounts each have one key.
MASK_KEY = ("collector", "mask")
WEIGHT_KEY = "priority_weight"
STEPS_KEY = "steps_to_next_obs"

TRANSITION_KEYS = {"reward": "reward", "done": "done", "terminated": "terminated"}


def default_log_prob_key() -> str:
    return "sample_log_prob" if composite_lp_aggregate() else "action_log_prob"


def make_keys(owner: Any) -> Any:
    """The default keys of `owner`: its `_default_keys`, or a subclass's own `_AcceptedKeys` dataclass."""
    if hasattr(owner, "_AcceptedKeys"):
        return owner._AcceptedKeys()
    return SimpleNamespace(**{name: key or default_log_prob_key() for name, key in owner._default_keys.items()})


def rename_keys(owner: Any, renamed: dict[str, NestedKey | None]) -> None:
    """None restores a default."""
    defaults = vars(make_keys(owner))
    for name in renamed:
        if name not in defaults:
            known = list(defaults)
            raise KeyError(f"{type(owner).__name__} has no key {name!r}, only {known}.{suggestion(name, known)}")
    for name, key in renamed.items():
        setattr(owner.tensor_keys, name, defaults[name] if key is None else as_key(key))
