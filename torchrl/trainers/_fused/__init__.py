"""Fused updates: a stock loss over MLPs, its gradients and Adam, as a short list of native calls."""

from torchrl.trainers._fused.update import FusedUpdate

__all__ = ["FusedUpdate"]
