"""The files of every format version, as tests/fixtures/ keeps them, still mean what they did."""

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close

from format_fixtures import FOLDER, LABEL, X, write_data, write_present_versions
from gradplan._errors import add_note
from programs import gradplan, gradplan_run

ADVICE = (
    "A format has changed, but its version has not. Raise the version, keep reading the old one, and run "
    "tools/make-fixtures. If this version has never been released, delete its files from tests/fixtures/ "
    "instead of raising it."
)


def kept(*patterns):
    paths = [path for pattern in patterns for path in sorted(FOLDER.glob(pattern))]
    return [pytest.param(p, id=p.name, marks=[pytest.mark.cuda] if "cuda" in p.name else []) for p in paths]


@pytest.fixture(scope="module")
def present(tmp_path_factory):
    return write_present_versions(tmp_path_factory.mktemp("formats"))


def layout_of(state):
    with safe_open(state, "np") as file:
        keys = set(file.metadata())
    return keys, {name: (tensor.dtype, tensor.shape) for name, tensor in load_file(state).items()}


def test_each_format_is_still_that_of_its_fixture(present):
    for path in present:
        fixture = FOLDER / path.name
        assert fixture.exists(), f"There is no {fixture}: run tools/make-fixtures."
        if path.suffix == ".fbs":
            assert path.read_text() == fixture.read_text(), ADVICE
        elif path.suffix == ".safetensors":
            assert layout_of(path) == layout_of(fixture), ADVICE


def after_the_second_step(state):
    """By PyTorch, from the state of the first."""
    before = load_file(state)
    weights = {name: before[name].requires_grad_() for name in ("fc.weight", "fc.bias")}
    F.cross_entropy(F.linear(torch.tensor(X[2:]), *weights.values()), torch.tensor(LABEL[2:])).backward()
    momenta = {name: before[f"optimizer.{name}.momentum_buffer"] for name in weights}
    return {name: (w - 0.5 * (0.25 * momenta[name] + w.grad)).detach() for name, w in weights.items()}


@pytest.mark.parametrize("state", kept("state-*"))
@pytest.mark.parametrize("model", kept("*.json", "*.gpir", "*.gplan"))
def test_each_model_resumes_from_each_state(model, state, tmp_path):
    plan = model if model.suffix == ".gplan" else tmp_path / "model.gplan"
    try:
        if plan != model:
            gradplan("compile", model, "-o", plan)
        options = ("--steps", 1, "--state", state, "--save-state", tmp_path / "next")
        gradplan_run(plan, *write_data(tmp_path), *options, simulate="cuda" in model.name)
        expected, found = after_the_second_step(state), load_file(tmp_path / "next")
        assert_close({name: found[name] for name in expected}, expected)
    except AssertionError as failure:
        add_note(failure, ADVICE)
        raise
