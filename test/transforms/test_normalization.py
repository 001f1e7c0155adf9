import pytest
import torch
from tensordict import TensorDict
from transform_fixtures import NEXT_OBS, OBS, REWARD, Counting, counting, play, scalars

from torchrl.data import Bounded
from torchrl.envs import ObservationNorm, RewardScaling, StepCounter, TransformedEnv, VecNorm


@pytest.mark.parametrize(
    ("standard", "seen", "sent", "ends"), [(False, [3, 5], -0.25, (-1, 3)), (True, [0, 0.5], 2, (-1, 0))]
)
def test_fixed_statistics_and_their_inverse(standard, seen, sent, ends):
    env = counting(ObservationNorm(1, 2, [OBS], in_keys_inv=["action"], standard_normal=standard))
    assert scalars(play(env, 2), OBS) == seen
    assert env.base_env.actions[0] == sent and env.action_spec == Bounded(*ends, (1,))


def test_a_negative_scale_flips_the_bounds():
    env = counting(ObservationNorm(1, -2, ["pair"]), RewardScaling(1, 0))
    assert env.observation_spec["pair"] == Bounded(-19, 21, (2,))
    assert scalars(play(env, 2), REWARD) == [1, 1]


@pytest.mark.parametrize("standard", [False, True])
def test_init_stats_standardises_and_loads_into_a_new_transform(standard):
    norm = ObservationNorm(in_keys=[OBS], standard_normal=standard)
    env = counting(norm, lengths=[3, 3])
    with pytest.raises(RuntimeError, match="init_stats"):
        env.reset()
    with pytest.raises(ValueError, match="time"):
        norm.init_stats(12)
    norm.init_stats(12, reduce_dim=(0, -2), cat_dim=1)
    other = counting(ObservationNorm(in_keys=[OBS]))
    other.load_state_dict(env.state_dict())
    assert scalars(play(other, 3), OBS) == pytest.approx([-1.1726, 0, 1.1726], abs=1e-4)


def test_init_stats_keeps_dimensions_and_only_centres_a_constant():
    norm = ObservationNorm(in_keys=["pair"], standard_normal=True)
    counting(norm, lengths=1)
    norm.init_stats(4, reduce_dim=[-1, -2], cat_dim=0, keep_dims=[1])
    assert (norm.loc.tolist(), norm.scale.tolist()) == ([0], [1])


def test_running_statistics_match_published_torchrl():
    data = play(counting(VecNorm()))
    assert scalars(data, NEXT_OBS) == pytest.approx([1, 1.2247, 1.3415, -0.1562, 0.6933], abs=2e-4)
    assert scalars(data, REWARD) == pytest.approx([0, 0.9999, 1.2247, -0.9045, 0.2672], abs=2e-4)


def test_clones_pool_their_statistics_and_a_frozen_copy_changes_nothing():
    norm = VecNorm([OBS], decay=1)
    clone, frozen = norm.clone(), norm.frozen_copy()
    norm(TensorDict(observation=torch.zeros(1000, 1), batch_size=[1000]))
    clone(TensorDict(observation=torch.full((1000, 1), 2.0), batch_size=[1000]))
    assert frozen(TensorDict(observation=torch.tensor([5.0])))[OBS] == 4
    state = norm.state_dict()["_extra_state"]
    assert [state[f"observation/{name}"].item() for name in ("weight", "mean", "variance")] == [2000, 1, 1]
    assert norm.denorm(TensorDict(observation=torch.tensor([4.0])))[OBS] == 5
    assert norm.to_observation_norm()(TensorDict(observation=torch.tensor([5.0])))[OBS] == 4


def test_statistics_stay_live_when_an_env_is_wrapped_again():
    norm = VecNorm([OBS], decay=1)
    play(TransformedEnv(TransformedEnv(Counting(), norm), StepCounter()), 2)
    assert norm.loc[OBS] == 2


def test_a_partial_reset_counts_the_restarted_envs_alone():
    norm = VecNorm([OBS], decay=1)
    play(counting(norm, lengths=[2, 5]), 3)
    seen = torch.tensor([1.0, 2, 3, 1, 2, 1, 2, 3, 4])
    torch.testing.assert_close((norm.loc[OBS][0], norm.scale[OBS][0]), (seen.mean(), seen.std(correction=0)))


def test_decay_weighs_whole_batches_and_survives_a_large_mean():
    batches = 1e8 + torch.randn(6, 4, 2, 3, dtype=torch.float64)
    norm = VecNorm([OBS], decay=0.5, shapes=[(3,)])
    for batch in batches:
        result = norm(TensorDict(observation=batch, batch_size=[4]))[OBS]
    weights = (0.5 ** torch.arange(5.0, -1, -1)).double().view(6, 1, 1, 1).expand(6, 4, 2, 1)
    mean = (batches * weights).sum((0, 1, 2)) / weights.sum()
    variance = ((batches - mean).square() * weights).sum((0, 1, 2)) / weights.sum()
    torch.testing.assert_close(result, (batches[-1] - mean) / variance.sqrt(), atol=1e-6, rtol=0)


def test_bad_values_leave_the_statistics_alone():
    norm = VecNorm([OBS])
    norm(TensorDict(observation=torch.ones(2)))
    for bad, message in [(torch.tensor([1, torch.nan]), "NaN"), (torch.ones(3, 2), "shape")]:
        with pytest.raises(ValueError, match=message):
            norm(TensorDict(observation=bad))
    with pytest.raises(KeyError, match="saved statistics"):
        VecNorm(["other"]).load_state_dict(norm.state_dict())
    assert norm.loc[OBS].tolist() == [1, 1]
    with pytest.raises(NotImplementedError, match="shared_td"):
        VecNorm(shared_td=TensorDict())
