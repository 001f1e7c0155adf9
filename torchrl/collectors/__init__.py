"""Collectors: an env and a policy in, batches out."""

from torchrl._aliases import old_names
from torchrl.collectors.collector import BaseCollector, Collector
from torchrl.modules import RandomPolicy

__all__ = ["BaseCollector", "Collector", "RandomPolicy"]

__getattr__ = old_names(__name__)
