"""Deep deterministic policy gradients, for continuous actions (arXiv 1509.02971)."""

from torchrl.algorithms._off_policy import DeterministicSettings, deterministic_actor, off_policy_run, q_critic
from torchrl.algorithms._parts import adam
from torchrl.algorithms._task import Task
from torchrl.objectives import DDPGLoss, SoftUpdate
from torchrl.trainers import Learner, Run

RecipeSettings = DeterministicSettings


def build(settings: RecipeSettings) -> Run:
    task = Task(settings, actions="bounded")
    (actor, explorer), critic = deterministic_actor(settings, task), q_critic(settings, task)
    loss = DDPGLoss(actor, critic, delay_actor=True)
    steps = [adam(settings, critic.parameters(), ["loss_value"]), adam(settings, actor.parameters(), ["loss_actor"])]
    return off_policy_run(settings, task, Learner(loss, steps, SoftUpdate(loss, tau=settings.tau)), actor, explorer)
