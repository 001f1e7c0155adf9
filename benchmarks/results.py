"""Trains each recipe on its tasks, and writes the returns to benchmarks/results/learning.json and docs/algorithms.md.

Each run is the `torchrl train` command that the table shows. The exit status is 1 if a run fails or a bar is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from harness import files, text

SEEDS = (0, 1, 2)


class Task(NamedTuple):
    algorithm: str
    env: str
    bar: float  # the least median return

    @property
    def name(self) -> str:
        return f"{self.algorithm}/{self.env}"


TASKS = [
    *(Task(algorithm, "CartPole-v1", 475) for algorithm in ("ppo", "a2c", "dqn")),
    *(Task(algorithm, "Pendulum-v1", -200) for algorithm in ("ppo", "sac", "td3", "ddpg")),
    Task("dqn", "LunarLander-v3", 150),
]


def select(names: Sequence[str]) -> list[Task]:
    for name in names:
        if not any(name in (task.algorithm, task.env, task.name) for task in TASKS):
            raise ValueError(f"There is no task {name!r}. Known: {', '.join(task.name for task in TASKS)}.")
    return [task for task in TASKS if not names or {task.algorithm, task.env, task.name} & set(names)]


def train(task: Task, seed: int, overrides: Sequence[str]) -> dict[str, Any]:
    """The run's summary."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        settings = [f"env={task.env}", f"seed={seed}", f"run_dir='{folder}'", *overrides]
        command = [sys.executable, "-m", "torchrl", "train", task.algorithm, *settings]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        process = subprocess.run(command, cwd=files.ROOT, env=environment, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(f"seed {seed} ended with status {process.returncode}: {process.stderr[-500:].strip()}")
        return json.loads((folder / "summary.json").read_text())


def record(task: Task, summaries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    returns = [summary["eval_return"] for summary in summaries]
    return task._asdict() | {
        "frames": summaries[0]["frames"],
        "seconds": statistics.median(summary["train_seconds"] for summary in summaries),
        "return": statistics.median(returns),
        "returns": returns,
        "episodes": summaries[0]["eval_episodes"],
        "hardware": files.hardware(),
        "versions": {name: metadata.version(name) for name in ("torch", "tensordict", "gymnasium")},
    }


def table(records: dict[str, dict[str, Any]]) -> str:
    header = ["Algorithm", "Task", "Frames", "Seconds", "Median return", "Seeds 0, 1, 2", "Bar", "Command"]
    rows = [
        [
            f"`{task.algorithm}`",
            task.env,
            f"{entry['frames']:,}",
            f"{entry['seconds']:.1f}",
            f"{entry['return']:.0f}",
            ", ".join(f"{value:.0f}" for value in entry["returns"]),
            f"{task.bar:g}" + ("" if entry["return"] >= task.bar else " (missed)"),
            f"`torchrl train {task.algorithm} env={task.env}`",
        ]
        for task in TASKS
        if (entry := records.get(task.name))
    ]
    return text.markdown(header, "llrrrrrl", rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="algorithms, envs or algorithm/env; by default all")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; more than the cores inflates the seconds")
    parser.add_argument("--quick", action="store_true", help="one tiny run of each, with nothing written")
    arguments = parser.parse_args()
    try:
        tasks, pool = select(arguments.names), ThreadPoolExecutor(arguments.jobs)
    except ValueError as error:
        parser.error(str(error))
    seeds, overrides = (SEEDS[:1], ["frames=200", "eval_episodes=1"]) if arguments.quick else (SEEDS, [])
    runs = {task: [pool.submit(train, task, seed, overrides) for seed in seeds] for task in tasks}
    all_passed = True
    try:
        for task, futures in runs.items():
            try:
                entry = record(task, [future.result() for future in futures])
            except RuntimeError as error:
                print(f"{task.name}: FAILED, {error}", flush=True)
                all_passed = False
                continue
            print(table({task.name: entry}).splitlines()[-1], flush=True)
            if not arguments.quick:
                all_passed &= entry["return"] >= task.bar
                save(task, entry, files.LEARNING_JSON, files.ROOT / "docs" / "algorithms.md")
    finally:
        pool.shutdown(cancel_futures=True)
    return 0 if all_passed else 1


def save(task: Task, entry: dict[str, Any], store: Path, page: Path) -> None:
    """Replaces one task's result, and keeps the others."""
    records = (json.loads(store.read_text(encoding="utf-8")) if store.exists() else {}) | {task.name: entry}
    files.write_json(store, dict(sorted(records.items())))
    files.write_sections(page, {"results": table(records)})


if __name__ == "__main__":
    sys.exit(main())
