"""Starts the contenders' processes, and talks to them."""

import json
import os
import select
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from harness.files import BENCHMARKS, ROOT
from harness.rows import Contender

_PATIENCE = 900  # seconds for one reply, which may include compiling RLtools or a slow race


class WorkerError(Exception):
    """A workload failed, or its process did."""


def peers_python() -> Path:
    """The interpreter of `.venv-peers`, which is built when it is missing, unfinished or older than peers.txt."""
    folder, wanted = ROOT / ".venv-peers", BENCHMARKS / "peers.txt"
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        print(f"Building {folder}, which takes several gigabytes.", flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-r", wanted], check=True, env=_environment("published", 1))
        installed.write_text(wanted.read_text())
    return python


def _environment(library: str, threads: int) -> dict[str, str]:
    dropped = ("PYTHONPATH", "PYTHONSAFEPATH", "TORCHRL_FAST")  # a worker imports the workloads beside it
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment |= {f"{pool}_NUM_THREADS": str(threads) for pool in ("OMP", "MKL", "OPENBLAS")}
    return environment | ({"PYTHONPATH": str(ROOT)} if library == "ours" else {})


def _cores(threads: int) -> list[int]:
    """The last cores, since the first serves most interrupts. Only Linux can pin."""
    available = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if threads > (len(available) or os.cpu_count() or 1):
        raise WorkerError(f"This row needs {threads} cores.")
    return available[-threads:]


class Workers:
    """One long-lived process for each library and thread count. One that dies is started again when next needed."""

    def __init__(self, peers: Path | None, log: IO[str]) -> None:
        self._peers, self._log = peers, log
        self._processes: dict[tuple[str, int], subprocess.Popen] = {}
        self._in_use: set[tuple[str, int]] = set()
        self.versions: dict[str, dict[str, str]] = {}

    def measure(self, contender: Contender, round_number: int, seconds: float) -> dict[str, Any]:
        key = contender.library, contender.threads
        if key not in self._processes:
            self._start(*key)
        self._in_use.add(key)
        return self._ask(key, "measure", asdict(contender), round_number, seconds)

    def release(self) -> None:
        """Frees what the last rows set up. A worker that cannot is replaced."""
        while self._in_use:
            if (key := self._in_use.pop()) in self._processes:
                try:
                    self._ask(key, "release")
                except WorkerError:
                    self._stop(key)

    def close(self) -> None:
        for key in list(self._processes):
            self._stop(key)

    def _start(self, library: str, threads: int) -> None:
        python = sys.executable if library == "ours" else self._peers
        self._processes[library, threads] = subprocess.Popen(
            [str(part) for part in (python, BENCHMARKS / "worker.py", library, *_cores(threads))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            cwd=Path(self._log.name).parent,  # MuJoCo leaves a log where it runs
            env=_environment(library, threads),
        )
        try:
            self.versions[library] = self._ask((library, threads), "identify")
        except WorkerError:
            self._stop((library, threads))
            raise

    def _ask(self, key: tuple[str, int], method: str, *arguments: Any) -> Any:
        process = self._processes[key]
        assert process.stdout is not None
        with suppress(BrokenPipeError):  # the missing reply reports it
            print(json.dumps([method, arguments]), file=process.stdin, flush=True)
        if not select.select([process.stdout], [], [], _PATIENCE)[0]:
            self._stop(key)
            raise WorkerError(f"No reply in {_PATIENCE} s.")
        if not (line := process.stdout.readline()):
            self._stop(key)
            raise WorkerError(f"The worker ended with status {process.returncode}.")
        reply = json.loads(line)
        if "error" in reply:
            raise WorkerError(reply["error"])
        return reply["value"]

    def _stop(self, key: tuple[str, int]) -> None:
        if (process := self._processes.pop(key, None)) is not None:
            try:
                process.communicate(timeout=5)  # closing its input asks it to end
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()
