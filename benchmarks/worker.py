"""One contender's process, started by run.py. It reads a request and writes a reply, each a line of JSON."""

import gc
import importlib
import json
import os
import platform
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from workloads import Result, Work

_OUR_PACKAGE = Path(__file__).resolve().parents[1] / "torchrl"
_PACKAGES = ("torch", "tensordict", "gymnasium", "numpy")
_OWN_PACKAGES = {"rltools": ("rltools", "mkl"), "cpprb": ("cpprb",), "sb3": ("stable-baselines3",)}


class Server:
    def __init__(self, library: str) -> None:
        self.library = library
        self.prepared: dict[str, tuple[Iterator[Work], Work]] = {}

    def identify(self) -> dict[str, str]:
        """The versions in use. Fails if `import torchrl` gives the other library."""
        names = (*_PACKAGES, *_OWN_PACKAGES.get(self.library, ()))
        versions = {"python": platform.python_version()} | {name: metadata.version(name) for name in names}
        if self.library in ("ours", "published"):
            torchrl = importlib.import_module("torchrl")
            found = Path(str(torchrl.__file__)).resolve().parent
            is_published = found.is_relative_to(Path(sys.prefix).resolve()) and not hasattr(torchrl, "explain")
            if not (found == _OUR_PACKAGE if self.library == "ours" else is_published):
                raise RuntimeError(f"The worker for {self.library!r} imported the wrong torchrl, from {found}.")
            if self.library == "ours":
                importlib.import_module("torchrl.ops._native")  # without it we would time the torch references
            versions["torchrl"] = torchrl.__version__
        return versions

    def measure(self, contender: dict[str, Any], round_number: int, seconds: float) -> Result:
        """One round: the time of one unit, over calls that last at least `seconds` together."""
        if self.library == "ours":
            os.environ["TORCHRL_FAST"] = str(int(contender["fast"]))
        module, name = contender["workload"].split(".")
        workload = getattr(importlib.import_module(f"workloads.{module}"), name)
        arguments, key = json.loads(contender["arguments"]), json.dumps(contender)
        if contender["is_race"]:
            return workload(round_number, **arguments)
        if key not in self.prepared:
            if "torch" in sys.modules:
                sys.modules["torch"].manual_seed(0)
            stages = workload(**arguments)
            self.prepared[key] = stages, next(stages)
            _time(self.prepared[key][1], seconds / 2)  # first calls allocate and choose lanes
        work = self.prepared[key][1]
        result: Result = {"seconds": _time(work, seconds)}
        if self.library == "ours" and work.subject is not None:
            with suppress(TypeError):  # it has no lanes
                result["note"] = sys.modules["torchrl"].explain(work.subject).lane
        return result

    def release(self) -> None:
        prepared, self.prepared = self.prepared, {}
        for stages, _ in prepared.values():
            with suppress(StopIteration):
                next(stages)
        del prepared
        gc.collect()
        gc.freeze()  # later collections then skip what was imported, which makes them short


def _time(work: Work, seconds: float) -> float:
    call, calls, started = work.call, 0, time.perf_counter()
    while True:
        call()
        calls += 1
        if (elapsed := time.perf_counter() - started) >= seconds:
            return elapsed / (calls * work.units)


def main(library: str, *cores: str) -> None:
    if cores:
        os.sched_setaffinity(0, map(int, cores))  # before any import starts a thread
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the libraries print goes to the log
    warnings.simplefilter("ignore")
    server = Server(library)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply = {"value": getattr(server, method)(*arguments)}
        except Exception as error:
            if library != "published":  # a black box, and a traceback would quote its source
                traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
