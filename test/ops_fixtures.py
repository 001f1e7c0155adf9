"""Runs a test on the kernels and on their torch references."""

import pytest

from torchrl.ops import _extension as ext

INSTRUCTION_SETS = ext.native.supported_instruction_sets() if ext.native else []
needs_extension = pytest.mark.skipif(ext.native is None, reason="the extension is not built")


@pytest.fixture(params=["reference", *(["native"] if ext.native else [])])
def backend(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(ext, "native", None)


@pytest.fixture(params=["reference", *INSTRUCTION_SETS])
def instruction_set(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(ext, "native", None)
        yield
        return
    before = ext.native.instruction_set()
    ext.native.use_instruction_set(request.param)
    yield
    ext.native.use_instruction_set(before)


def strided(tensor):
    """The same values, not contiguous."""
    return tensor.new_empty((*tensor.shape, 2))[..., 0].copy_(tensor)


def chi_square_is_plausible(counts, probabilities):
    """Whether the statistic is within five standard deviations of its mean."""
    expected = probabilities / probabilities.sum() * counts.sum()
    freedom = len(counts) - 1
    return ((counts - expected) ** 2 / expected).sum() < freedom + 5 * (2 * freedom) ** 0.5
