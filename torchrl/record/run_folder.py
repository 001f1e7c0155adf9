"""The folder of one run."""

from __future__ import annotations

import itertools
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import yaml
from torch import Tensor, nn

from torchrl._version import __version__

FORMAT_VERSION = 1


def _as_json(values: Mapping[str, Any], **options: Any) -> str:
    finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}
    return json.dumps(finite, **options) + "\n"


def _read(folder: str | os.PathLike, name: str, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    path = Path(os.path.expanduser(folder), name)
    if not path.is_file():
        raise FileNotFoundError(f"{str(path)!r} is missing, so {str(folder)!r} is not the folder of a finished run.")
    try:
        content = parse(path.read_bytes())
    except (ValueError, yaml.YAMLError, safetensors.SafetensorError) as error:
        raise ValueError(f"{str(path)!r} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{str(path)!r} is damaged: expected named entries, got {type(content).__name__}.")
    return content


def _check_manifest(folder: str | os.PathLike) -> None:
    manifest, path = _read(folder, "manifest.json", json.loads), str(Path(folder, "manifest.json"))
    if manifest.get("kind") != "run" or not isinstance(version := manifest.get("format_version"), int):
        raise ValueError(f"{path!r} does not describe a run.")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path!r} has format {version}, and this torchrl reads up to {FORMAT_VERSION}: upgrade it.")


def read_config(folder: str | os.PathLike) -> dict[str, Any]:
    """The settings in a run folder."""
    _check_manifest(folder)
    return _read(folder, "config.yaml", yaml.safe_load)


def read_policy(folder: str | os.PathLike) -> dict[str, Tensor]:
    """The policy's state dict in a run folder."""
    _check_manifest(folder)
    return _read(folder, "policy.safetensors", safetensors.torch.load)


class RunFolder:
    """Claims `path`, which must be new or empty, for one run.

    It holds `manifest.json`, `config.yaml`, `metrics.jsonl` (one object a line), `policy.safetensors`, and last of all
    `summary.json`. Each file but the metrics appears whole or not at all.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(os.path.expanduser(path))
        self.require_free(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            # Of two runs that start together, only one can create this.
            with (self.path / "manifest.json").open("x", encoding="utf-8") as manifest:
                manifest.write(_as_json({"kind": "run", "format_version": FORMAT_VERSION, "torchrl": __version__}))
        except FileExistsError:
            self.require_free(self.path)
            raise

    @staticmethod
    def require_free(path: str | os.PathLike) -> None:
        """Raises `FileExistsError` if `path` is a file, or a folder that holds anything."""
        path = Path(os.path.expanduser(path))
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise FileExistsError(f"The run folder {str(path)!r} is already in use. Choose another run_dir.")

    @classmethod
    def numbered(cls, path: str | os.PathLike) -> RunFolder:
        """Claims `path`, or if that is in use `path-2`, `path-3` and so on."""
        # A parent that is a file must fail here, and not look like a name in use.
        Path(os.path.expanduser(path)).parent.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            try:
                return cls(path if attempt == 1 else f"{path}-{attempt}")
            except FileExistsError:
                continue
        raise AssertionError("unreachable")

    def _write(self, name: str, content: bytes) -> None:
        staging = self.path / f".{name}.partial"
        with staging.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        staging.replace(self.path / name)

    def save_config(self, config: Mapping[str, Any]) -> None:
        self._write("config.yaml", yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True).encode())

    def log(self, metrics: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(_as_json(metrics))

    def save_policy(self, policy: nn.Module) -> None:
        tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in policy.state_dict().items()}
        self._write("policy.safetensors", safetensors.torch.save(tensors))

    def save_summary(self, summary: Mapping[str, Any]) -> None:
        self._write("summary.json", _as_json(summary, indent=2).encode())
