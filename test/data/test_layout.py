import pytest
import torch
from tensordict import TensorDict

from torchrl.data._layout import Layout, put, wrap


@pytest.mark.parametrize("device", [None, torch.device("cpu"), "cpu"])
def test_wrap_builds_what_tensordict_does(device):
    """It sets private attributes, so this is the test that notices a change in tensordict."""
    values, shape = {"a": torch.zeros(2)}, torch.Size([2])
    assert vars(wrap(values, shape, device, ["time"])) == vars(TensorDict._new_unsafe(values, shape, device, ["time"]))


def test_put_respects_locks_and_devices():
    with pytest.raises(RuntimeError, match="locked"):
        put(TensorDict().lock_(), "a", torch.zeros(1))
    data = TensorDict(device="meta")
    put(data, "a", torch.zeros(1))
    assert data["a"].is_meta


def test_a_layout_takes_data_apart_and_rebuilds_it():
    data = TensorDict({"a": torch.ones(2), "team": TensorDict({"b": torch.rand(2, 3)}, [2, 3])}, [2])
    layout = Layout.of(data)
    rebuilt = layout.build(layout.flatten(data), data.batch_size, names=["env"])
    assert (rebuilt == data).all()
    assert (rebuilt["team"].batch_size, rebuilt["team"].names) == ((2, 3), ["env", None])
    assert layout.flatten(data.exclude("a")) is None
    assert layout.flatten(data.clone().rename_key_("a", "c")) is None
    assert Layout.of(TensorDict(text="words")) is None
