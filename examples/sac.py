"""SAC on a task with bounded continuous actions. A `Run` owns the loop, and the script reads its metrics.

python examples/sac.py env=Pendulum-v1 seed=1
"""

import hydra
import torch
from omegaconf import DictConfig
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import Compose, DoubleToFloat, GymEnv, RewardSum, TransformedEnv
from torchrl.modules import MLP, NormalParamExtractor, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from torchrl.trainers import EpisodeEvaluator, Learner, OptimizerStep, Phase, Replay, Run


def make_env(name: str) -> TransformedEnv:
    return TransformedEnv(GymEnv(name), Compose(DoubleToFloat(), RewardSum()))


@hydra.main(config_path=".", config_name="sac", version_base="1.3")
def main(cfg: DictConfig) -> None:
    torch.set_num_threads(cfg.threads)
    env = make_env(cfg.env)
    env.set_seed(cfg.seed)  # seeds torch too
    observation_size, action_size = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]

    def mlp(inputs: int, outputs: int) -> MLP:
        return MLP(inputs, outputs, num_cells=list(cfg.hidden), activation_class=nn.ReLU)

    actor = ProbabilisticActor(
        TensorDictSequential(
            TensorDictModule(mlp(observation_size, 2 * action_size), ["observation"], ["params"]),
            TensorDictModule(NormalParamExtractor(), ["params"], ["loc", "scale"]),
        ),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": env.action_spec.low, "high": env.action_spec.high},
    )
    critic = ValueOperator(mlp(observation_size + action_size, 1), in_keys=["observation", "action"])

    # The loss makes two critics from this one, so their optimiser takes the loss's parameters.
    loss = SACLoss(actor, critic, num_qvalue_nets=2, loss_function="l2", alpha_init=cfg.alpha)
    loss.make_value_estimator(gamma=cfg.gamma)
    steps = [
        OptimizerStep(torch.optim.Adam(loss.qvalue_network_params.parameters(), cfg.lr), ["loss_qvalue"]),
        OptimizerStep(torch.optim.Adam(actor.parameters(), cfg.lr), ["loss_actor"]),
        OptimizerStep(torch.optim.Adam([loss.log_alpha], cfg.lr), ["loss_alpha"]),
    ]
    learner = Learner(loss, steps, SoftUpdate(loss, tau=cfg.tau))

    collector = Collector(env, actor, frames_per_batch=1, total_frames=cfg.frames, init_random_frames=cfg.random_frames)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(cfg.buffer_size), batch_size=cfg.batch_size)
    phase = Phase(Replay(buffer, cfg.updates_per_frame, keys=loss.in_keys), learner, start=cfg.random_frames)
    evaluator = EpisodeEvaluator(make_env(cfg.env), cfg.eval_episodes)
    run = Run(actor, collector, [phase], evaluator, report_every=cfg.report_every)

    for metrics in run:
        if "episode_return" in metrics:
            print(f"{metrics['frames']:,} frames: return {metrics['episode_return']:.1f}")

    print(f"Evaluation return: {run.evaluate()['eval_return']:.1f}")
    run.close()


if __name__ == "__main__":
    main()
