import subprocess
import sys

SCRIPT = """
import importlib, logging, multiprocessing, os, sys, threading, warnings
import gymnasium, numpy, tensordict, tensordict.nn, torch

def settings():
    return {
        "start method": multiprocessing.get_start_method(allow_none=True),
        "threads": (torch.get_num_threads(), threading.active_count()),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "warnings": list(warnings.filters),
        "environment": dict(os.environ),
        "random state": torch.get_rng_state().tolist(),
        "log-probability key": tensordict.nn.composite_lp_aggregate(),
    }

warnings.simplefilter("always")
before, loaded = settings(), set(sys.modules)
import torchrl
for package in torchrl._PACKAGES:
    if importlib.util.find_spec(f"torchrl.{package}"):
        getattr(torchrl, package)
changed = [name for name, value in settings().items() if value != before[name]]
assert not changed, changed
optional = {"mujoco", "dm_control", "vmas", "pettingzoo", "wandb", "tensorboard", "matplotlib", "torchvision", "pygame"}
assert not optional & (set(sys.modules) - loaded), optional & set(sys.modules)
for name, module in list(sys.modules.items()):
    for public in getattr(module, "__all__", ()) if name.startswith("torchrl") else ():
        getattr(module, public)
"""


def test_importing_prints_nothing_sets_nothing_and_loads_no_optional_package():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
