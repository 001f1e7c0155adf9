import pytest
import torch
from tensordict import TensorDict

from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.data.tensor_specs import StackedComposite


@pytest.fixture
def spec():
    entries = {"a": Bounded(0, 1, (2, 1)), "b": {"c": Categorical(3, (2,))}, ("b", "d"): Unbounded(2)}
    return Composite(entries, batch_size=[2])


def test_nested_keys(spec):
    assert spec.keys(True, True) == ["a", ("b", "c"), ("b", "d")] and list(spec) == ["a", "b"]
    assert ("b", "c") in spec and ("a", "c") not in spec and spec["b"].shape == (2,)
    assert spec.select(("b", "c")).keys(True, True) == spec.exclude("a", ("b", "d")).keys(True, True) == [("b", "c")]
    assert spec.update({"b": {"e": Unbounded(2)}})["b"].keys() == ["c", "d", "e"]
    assert spec.separates("b").keys() == ["b"] and spec.keys() == ["a"]
    with pytest.raises(KeyError, match="Did you mean 'a'"):
        spec["A"]


def test_values_are_checked_entry_by_entry(spec):
    value = spec.zero().set("extra", torch.ones(2))
    assert spec.is_in(value) and not spec.is_in(value.exclude(("b", "c")))
    value["a"] += 5
    assert not spec.is_in(value) and spec.project(value)["a"].max() == 1


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        (("x", "y"), Unbounded(3), ValueError),
        (("a", "y"), Unbounded(2), KeyError),
        ("x", 1, TypeError),
        (0, Unbounded(2), TypeError),
    ],
)
def test_a_refused_entry_changes_nothing(spec, key, value, error):
    before = spec.clone()
    with pytest.raises(error):
        spec[key] = value
    assert spec == before


def test_a_lock_holds_for_nested_entries_but_not_for_clones(spec):
    spec.lock_()
    for change in (lambda: spec["b"].set("x", Unbounded(2)), lambda: spec.pop("a"), lambda: setattr(spec, "shape", ())):
        with pytest.raises(RuntimeError, match="locked"):
            change()
    assert ("b", "x") in spec.clone().set(("b", "x"), Unbounded(2))


def test_entries_move_to_the_device():
    assert Composite(a=Unbounded(), device="meta")["a"].device.type == "meta"
    assert Composite(a=Unbounded()).zero().device is None


def test_composites_that_differ_stack_lazily():
    first, second = (
        Composite(a=Unbounded(2), b=Categorical(2)),
        Composite(a=Unbounded(3), b=Categorical(2), c=Unbounded()),
    )
    stacked = torch.stack([first, second])
    assert isinstance(stacked, StackedComposite) and stacked[1] == second
    assert "a" in stacked and "c" not in stacked and dict(stacked.items())["b"] == Categorical(2, (2,))
    value = stacked.rand()
    assert value[1]["a"].shape == (3,) and stacked.is_in(value) and not stacked.is_in(TensorDict(batch_size=[2]))
