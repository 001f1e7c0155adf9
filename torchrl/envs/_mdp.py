"""From one step's data to the next step's input."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, lazy_stack
from tensordict.utils import NestedKey

from torchrl.data._layout import as_keys, as_path, entries, require, wrap

# Nested keys as {name: subtree}, where None stands for a whole entry.
KeyTree = dict[str, Any]
_NOTHING: KeyTree = {}


@functools.lru_cache(maxsize=256)
def key_tree(keys: tuple[NestedKey, ...]) -> KeyTree:
    paths = [as_path(key) for key in keys]
    return {
        name: None if (name,) in paths else key_tree(tuple(path[1:] for path in paths if path[0] == name))
        for name in dict.fromkeys(path[0] for path in paths)
    }


def lift(root: TensorDictBase | None, after: TensorDictBase | None, drop: KeyTree, keep: KeyTree | None) -> Any:
    """A new TensorDict that shares the entries of `after` and, below them, those of `root` in `keep` (None: all)."""
    source: Any = root if after is None else after
    if isinstance(source, LazyStackedTensorDict):
        dim, count = source.stack_dim, len(source.tensordicts)
        parts = ([None] * count if data is None else data.unbind(dim) for data in (root, after))
        return lazy_stack([lift(r, a, drop, keep) for r, a in zip(*parts, strict=True)], dim)
    old, new = ({} if data is None else entries(data) for data in (root, after))
    values = {**old, **new} if keep is None else {**{name: old[name] for name in keep if name in old}, **new}
    for name in drop:
        if drop[name] is None:
            values.pop(name, None)
    for name, value in values.items():
        if type(value) is TensorDict or type(value) is LazyStackedTensorDict:
            below = old.get(name) if keep is None or name in keep else None
            below = below if isinstance(below, TensorDictBase) else None
            values[name] = lift(below, new.get(name), drop.get(name, _NOTHING), keep and keep.get(name))
    for name in drop:
        if name in values and isinstance(values[name], TensorDictBase) and values[name].is_empty():
            del values[name]
    return wrap(values, source.batch_size, source.device)


def step_mdp(
    tensordict: TensorDictBase,
    next_tensordict: TensorDictBase | None = None,
    keep_other: bool = True,
    exclude_reward: bool = True,
    exclude_done: bool = False,
    exclude_action: bool = True,
    reward_keys: NestedKey | Sequence[NestedKey] = "reward",
    done_keys: NestedKey | Sequence[NestedKey] = "done",
    action_keys: NestedKey | Sequence[NestedKey] = "action",
) -> TensorDictBase:
    """The next step's input: the entries of "next" lifted to the root. Tensors are shared, not copied.

    With `keep_other`, root entries that "next" does not replace stay. The result is written into `next_tensordict` if
    one is given.
    """
    dropped = ["next"]
    for keys, excluded in ((reward_keys, exclude_reward), (done_keys, exclude_done), (action_keys, exclude_action)):
        if excluded:
            dropped += [keys] if type(keys) is str else as_keys(keys)
    keep = None if keep_other else key_tree(() if exclude_action else tuple(as_keys(action_keys)))
    result = lift(tensordict, require(tensordict, "next", "step_mdp"), key_tree(tuple(dropped)), keep)
    if tensordict._has_names():
        result.names = tensordict.names
    return result if next_tensordict is None else next_tensordict.update(result)
