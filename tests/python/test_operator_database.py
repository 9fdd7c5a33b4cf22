"""A slice of PyTorch's operator database, with an entry or two for each family. The tool runs all of it."""

import runpy

import pytest
import torch

from programs import ROOT

TOOL = runpy.run_path(str(ROOT / "tools/check_operators.py"))
LAYERS = """
    adaptive_max_pool2d avg_pool3d conv_transpose1d cross_entropy embedding_bag glu grid_sample
    instance_norm interpolate.bicubic max_pool2d max_unpool1d multi_margin_loss multilabel_margin_loss
    pad.replicate_negative pdist pixel_unshuffle rms_norm unfold
"""
OTHERS = """
    addmm arange bfloat16 cdist diag_embed diagonal_scatter einsum index_fill kthvalue linspace masked_scatter
    nan_to_num polygamma.polygamma_n_2 repeat roll rot90 searchsorted slice_scatter split std_mean
    index_reduce.amax linalg.det linalg.slogdet mode nanmedian special.log_ndtr triangular_solve
"""
ON_COMPLEX = "addbmm index_put lerp log1p nn.functional.conv1d pow scatter_add sigmoid std tan zero_"


@pytest.mark.parametrize("name", [f"nn.functional.{name}" for name in LAYERS.split()] + OTHERS.split())
def test_entry_matches_eager(name, dtype=torch.float64):
    (entry,) = TOOL["find_entries"]([name])
    outcome = TOOL["check_entry"](entry, [dtype], count=3, seed=0)
    assert outcome.verdicts
    assert not outcome.notes


@pytest.mark.parametrize("name", ON_COMPLEX.split())
def test_entry_matches_eager_on_complex_tensors(name):
    test_entry_matches_eager(name, torch.complex128)


def test_the_comparison_notices_a_wrong_second_derivative():
    (sample,) = TOOL["select_samples"](TOOL["find_entries"](["sin"])[0], torch.float64, count=1, seed=0)
    results = sample(sample.inputs)
    assert sample.difference(results) is None
    results[2][0] = results[2][0] * (1 + 1e-5)
    assert sample.difference(results).startswith("result 0 of order 2")
