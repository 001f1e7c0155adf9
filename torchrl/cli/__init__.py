"""The `torchrl` command."""

from torchrl.cli._main import main

__all__ = ["main"]
