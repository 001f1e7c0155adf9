import itertools
import logging
from types import SimpleNamespace

import pytest
import torch

import torchrl
from torchrl import _utils, timeit
from torchrl._checks import one_of, refuse, whole_number


@pytest.fixture
def clock(monkeypatch):
    """A clock that reads 0, 1, 4, 9 and so on."""
    ticks = (float(n * n) for n in itertools.count())
    monkeypatch.setattr(_utils, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    monkeypatch.setattr(timeit, "_totals", {})
    monkeypatch.setattr(timeit, "_print_calls", 0)


def test_timeit_keeps_a_true_mean(clock):
    assert timeit("a")(lambda: 7)() == 7
    with pytest.raises(ZeroDivisionError), timeit("a"):
        raise ZeroDivisionError
    timeit.mark_start("a")
    timeit.mark_end("a")
    assert timeit("b").start().elapsed() == 13
    assert timeit.todict(prefix="time") == {"time/a": 5} and timeit.todict(percall=False) == {"a": 15}
    assert timeit.print("run").startswith("run -- a took 5000.0000 msec")


def test_printevery(clock, caplog):
    for _ in range(6):
        with timeit("a"):
            pass
        timeit.printevery(2, 6, erase=True)
    assert len(caplog.records) == 2 and "3 calls" in caplog.messages[1]


def test_the_logger_shows_messages_where_nothing_is_configured(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    torchrl.logger.info("hello")
    assert capsys.readouterr().err == "hello\n"


def test_seeds_follow_published_torchrl():
    assert list(map(torchrl.seed_generator, (0, 1, 42))) == [795726461, 4087425277, 1445067485]


def test_compile_with_warmup_runs_eagerly_first(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model, mode: lambda x: (mode, model(x)))
    function = torchrl.compile_with_warmup(warmup=2, mode="compiled")(abs)
    assert [function(-1) for _ in range(3)] == [1, 1, ("compiled", 1)]


def test_auto_unwrap_is_restored():
    setting = torchrl.set_auto_unwrap_transformed_env(False)
    with setting, setting:
        assert not torchrl.auto_unwrap_transformed_env()
    assert torchrl.auto_unwrap_transformed_env()


def test_small_helpers():
    assert torchrl.KeyDependentDefaultDict(len)["abc"] == 3 and torchrl.prod(torch.Size([2, 3])) == 6
    assert torch.ones(1, device=_utils.get_available_device()).item() == 1


def test_argument_checks():
    assert whole_number("n", 1e6) == whole_number("n", torch.tensor(10**6)) == 10**6
    for bad in (0, 1.5, True, "3", None, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="n must be a whole number"):
            whole_number("n", bad)
    with pytest.raises(ValueError, match="Did you mean 'same'"):
        one_of("padding", "Sam", ["same", "constant"])
    with pytest.raises(NotImplementedError, match="b=0"):
        refuse(1, a=None, b=0)
