"""The training loop: a Run of Phases, each with a source of batches and a Learner."""

from torchrl.trainers.evaluation import EpisodeEvaluator
from torchrl.trainers.learner import Learner, OptimizerStep
from torchrl.trainers.phase import Phase
from torchrl.trainers.run import Run
from torchrl.trainers.sources import Epochs, Replay, Source

__all__ = ["EpisodeEvaluator", "Epochs", "Learner", "OptimizerStep", "Phase", "Replay", "Run", "Source"]
