"""Double DQN on a task with a discrete action. The script owns the loop, and a `Learner` makes each update.

python examples/dqn.py env=CartPole-v1 seed=1
"""

import hydra
import torch
from omegaconf import DictConfig
from tensordict.nn import TensorDictSequential
from torch import nn

from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import Compose, DoubleToFloat, GymEnv, RewardSum, TransformedEnv
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate
from torchrl.trainers import EpisodeEvaluator, Learner, OptimizerStep


def make_env(name: str) -> TransformedEnv:
    return TransformedEnv(GymEnv(name), Compose(DoubleToFloat(), RewardSum()))


@hydra.main(config_path=".", config_name="dqn", version_base="1.3")
def main(cfg: DictConfig) -> None:
    torch.set_num_threads(cfg.threads)
    env = make_env(cfg.env)
    env.set_seed(cfg.seed)  # seeds torch too
    observation_size, num_actions = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]

    network = MLP(observation_size, num_actions, num_cells=list(cfg.hidden), activation_class=nn.ReLU)
    actor = QValueActor(network, in_keys=["observation"], spec=env.action_spec)
    greedy = EGreedyModule(env.action_spec, eps_end=cfg.final_epsilon, annealing_num_steps=cfg.exploration_frames)

    loss = DQNLoss(actor, loss_function="smooth_l1", double_dqn=True)
    loss.make_value_estimator(gamma=cfg.gamma)
    optimizer = torch.optim.Adam(loss.parameters(), cfg.lr)
    learner = Learner(
        loss,
        OptimizerStep(optimizer, max_grad_norm=cfg.max_grad_norm),
        HardUpdate(loss, value_network_update_interval=cfg.target_every),
    )

    explorer = TensorDictSequential(actor, greedy)
    collector = Collector(env, explorer, frames_per_batch=cfg.frames_per_batch, total_frames=cfg.frames)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(cfg.buffer_size), batch_size=cfg.batch_size)

    frames, returns = 0, []
    for batch in collector:
        frames += batch.numel()
        buffer.extend(batch)
        greedy.step(batch.numel())
        if frames > cfg.learning_starts:
            for _ in range(cfg.updates_per_batch):
                learner.update(buffer.sample())
        optimizer.param_groups[0]["lr"] = cfg.lr * max(0.0, 1 - frames / cfg.frames)

        returns += batch["next", "episode_reward"][batch["next", "done"]].tolist()
        if len(returns) >= cfg.report_episodes:
            print(f"{frames:,} frames: return {sum(returns) / len(returns):.1f}")
            returns.clear()
    collector.shutdown()

    result = EpisodeEvaluator(make_env(cfg.env), cfg.eval_episodes)(actor)
    print(f"Evaluation return: {result['eval_return']:.1f}")


if __name__ == "__main__":
    main()
