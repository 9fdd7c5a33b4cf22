"""A few of PyTorch's modules and optimizers, and timm's optimizers, under `jit`. The tool runs them all."""

import runpy

import pytest

from programs import ROOT

TOOL = runpy.run_path(str(ROOT / "tools/check_steps.py"))
ENTRIES = """
    nn.BatchNorm2d nn.CrossEntropyLoss nn.GRUCell nn.MultiheadAttention
    optim.AdamW optim.NAdam timm.adan timm.lamb timm.lion
"""


@pytest.mark.parametrize("name", ENTRIES.split())
def test_entry_is_compiled_and_matches_eager(name):
    outcome = TOOL["check_entry"](name, count=1)
    assert outcome.verdict is TOOL["Verdict"].COMPILED, outcome


@pytest.mark.parametrize("name", ["nn.Linear", "optim.Adam", "timm.lamb"])
def test_the_comparison_notices_a_step_that_runs_twice(name):
    def twice(step):
        return lambda *args, **kwargs: (step(*args, **kwargs), step(*args, **kwargs))[0]

    sample = next(TOOL["find_entries"]([name])[name]())
    expected = TOOL["run"](sample, lambda step: step)
    assert TOOL["first_difference"](TOOL["run"](sample, lambda step: step), expected) is None
    assert TOOL["first_difference"](TOOL["run"](sample, twice), expected)
