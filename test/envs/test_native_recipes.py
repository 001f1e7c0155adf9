"""`env=native/...` in the recipes."""

import pytest
import torch

from torchrl.algorithms import ConfigError, build, configure
from torchrl.envs import NativeEnv

ASYMMETRIC = ["env=native/Pendulum-v1", "env_kwargs.privileged=true", "env_kwargs.randomize.mass=[0.5,1.5]"]
SHORT = ["frames=256", "hidden=[8]", "eval_episodes=2", "max_episode_steps=10", "batch_size=16", "steps_per_batch=4"]


@pytest.mark.parametrize("algorithm", ["sac", "td3", "ddpg", "ppo"])
def test_only_critics_see_the_privileged_observation(algorithm):
    more = ["epochs=1"] if algorithm == "ppo" else ["random_frames=64", "updates_per_frame=0.05"]
    run = build(configure(algorithm, [*ASYMMETRIC, *SHORT, *more, "num_envs=16"]))
    loss, env = run.phases[0].learner.loss, run.collector.env
    assert isinstance(env.base_env, NativeEnv)
    assert env.batch_size == (16,)
    assert "privileged" not in run.policy.in_keys
    # The only matrices that are this wide are the critics' first: observation, privileged and, for Q, the action.
    width = 6 if algorithm == "ppo" else 7
    weights = [p for p in loss.parameters() if p.requires_grad and p.ndim > 1 and p.shape[-1] == width]
    before = [weight.detach().clone() for weight in weights]
    assert list(run)
    assert weights
    for weight, old in zip(weights, before, strict=True):
        assert weight.isfinite().all()
        assert not torch.equal(weight[..., 3:6], old[..., 3:6])
    assert len(env.reset()["privileged"][:, 1].unique()) == 16


def test_one_env_is_unbatched():
    env = build(configure("dqn", ["env=native/CartPole-v1", "num_envs=1", "max_episode_steps=3"])).collector.env
    assert env.rollout(10).shape == (3,)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env=native/CartPol-v1"], "Did you mean 'native/CartPole-v1'"),
        (["env=native/CartPole-v1", "env_kwargs.privileged=true"], "dqn has no critic"),
        (["env=native/CartPole-v1", "env_kwargs.gravty=1"], "Did you mean 'gravity'"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(ConfigError, match=message):
        build(configure("dqn", overrides))
