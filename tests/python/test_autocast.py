"""Results under autocast have eager's dtypes. tools/check_autocast.py runs the whole operator database."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from programs import ROOT

TOOL = runpy.run_path(str(ROOT / "tools/check_autocast.py"))
ENTRIES = """
    square inner matmul sum softmax nn.functional.cross_entropy nn.functional.nll_loss nn.functional.conv2d
    nn.functional.interpolate.bilinear nn.functional.interpolate.nearest nn.functional.pairwise_distance
    nn.functional.normalize nn.functional.rms_norm
"""
on_both_devices = pytest.mark.parametrize("device", ["cuda", "cpu"])


def verdicts(function, shapes, device):
    tensors = [torch.randn(shape) for shape in shapes]
    with TOOL["pretending_a_gpu"]():
        return {TOOL["compare"](function, tensors, device, narrow) for narrow in TOOL["NARROW"]}


@on_both_devices
@pytest.mark.parametrize("name", ENTRIES.split())
def test_entry_has_eagers_dtypes(name, device):
    (entry,) = (each for each in TOOL["database"].op_db if each.full_name == name)
    outcomes = set(TOOL["check_entry"](entry, device, samples=2))
    assert outcomes - {("not in eager", "")} == {("matches", "")}


@on_both_devices
@pytest.mark.parametrize("size", [3, 4])
def test_same_padding(size, device):
    shapes = [(2, 3, 8, 8), (4, 3, size, size)]
    assert verdicts(lambda x, w: F.conv2d(x, w, padding="same"), shapes, device) == {("matches", "")}


# Fake tensors have no GRU, and eager's LSTM on the CPU needs one with narrow arithmetic.
@pytest.mark.parametrize(
    ("kind", "device"), [(nn.LSTM, "cuda"), (nn.RNN, "cuda"), (nn.GRU, "cpu"), (nn.RNN, "cpu")]
)
def test_recurrent_layers(kind, device):
    layer = kind(4, 4)
    function = getattr(torch, layer.mode.lower())

    def run(x, hidden, *weights):
        state = (hidden, hidden) if kind is nn.LSTM else hidden
        return function(x, state, weights, True, 1, 0.0, True, False, False)

    shapes = [(3, 2, 4), (1, 2, 4), *(each.shape for each in layer.parameters())]
    assert verdicts(run, shapes, device) == {("matches", "")}


def test_the_comparison_notices_a_missed_cast(monkeypatch):
    monkeypatch.setattr("gradplan._capture.base.internals.escapes_autocast", lambda *_: False)
    assert {verdict for verdict, _ in verdicts(lambda x: (x @ x).square(), [(2, 2)], "cuda")} == {"wrong"}
