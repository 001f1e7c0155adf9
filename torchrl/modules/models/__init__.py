"""Networks."""

from torchrl.modules.models.mlp import MLP, DdpgMlpActor, DdpgMlpQNet

__all__ = ["MLP", "DdpgMlpActor", "DdpgMlpQNet"]
