"""PPO on a task with continuous actions, with the loop written out.

python examples/ppo.py env=Pendulum-v1 seed=1
"""

import hydra
import torch
from omegaconf import DictConfig
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule, TensorDictSequential

from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import ClipTransform, Compose, DoubleToFloat, GymEnv, RewardSum, SerialEnv, TransformedEnv
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from torchrl.trainers import EpisodeEvaluator


def make_env(name: str, count: int) -> TransformedEnv:
    env = SerialEnv(count, lambda: GymEnv(name))
    bounds = env.action_spec_unbatched
    # The env gets a clipped action. The batch keeps the Gaussian's own, which its log-probability belongs to.
    clip = ClipTransform(in_keys_inv=["action"], low=bounds.low, high=bounds.high)
    return TransformedEnv(env, Compose(DoubleToFloat(), clip, RewardSum()))


@hydra.main(config_path=".", config_name="ppo", version_base="1.3")
def main(cfg: DictConfig) -> None:
    torch.set_num_threads(cfg.threads)
    env = make_env(cfg.env, cfg.num_envs)
    env.set_seed(cfg.seed)  # seeds torch too
    observation_size, action_size = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]

    actor = ProbabilisticActor(
        TensorDictSequential(
            TensorDictModule(MLP(observation_size, action_size, num_cells=list(cfg.hidden)), ["observation"], ["loc"]),
            TensorDictModule(AddStateIndependentNormalScale(action_size), ["loc"], ["loc", "scale"]),
        ),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(observation_size, 1, num_cells=list(cfg.hidden)), in_keys=["observation"])

    advantage = GAE(gamma=cfg.gamma, lmbda=cfg.gae_lambda, value_network=critic)
    loss = ClipPPOLoss(
        actor, critic, clip_epsilon=cfg.clip_epsilon, entropy_coeff=cfg.entropy_coeff, normalize_advantage=True
    )
    optimizer = torch.optim.Adam(loss.parameters(), cfg.lr)

    collector = Collector(env, actor, frames_per_batch=cfg.frames_per_batch, total_frames=cfg.frames)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(collector.frames_per_batch),
        sampler=SamplerWithoutReplacement(),
        batch_size=cfg.batch_size,
    )

    frames = 0
    for batch in collector:
        buffer.extend(advantage(batch).reshape(-1))  # replaces the last batch
        for _ in range(cfg.epochs):
            for minibatch in buffer:
                terms = loss(minibatch)
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms.get("loss_entropy", 0)).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), cfg.max_grad_norm)
                optimizer.step()

        frames += batch.numel()
        returns = batch["next", "episode_reward"][batch["next", "done"]]
        if len(returns):
            print(f"{frames:,} frames: return {returns.mean():.1f}")
    collector.shutdown()

    result = EpisodeEvaluator(make_env(cfg.env, 1), cfg.eval_episodes)(actor)
    print(f"Evaluation return: {result['eval_return']:.1f}")


if __name__ == "__main__":
    main()
