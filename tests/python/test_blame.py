"""A failure while compiling is a refusal, an exception of the user's own, or a bug of ours."""

import pickle
import re
import runpy
import typing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gradplan
from gradplan._capture.graph import nodes
from gradplan._capture.recorder import shadows
from gradplan._errors import Reason
from programs import ROOT
from script_cases import installed_module

X = torch.ones(2, 3)


class Settings:
    pass


def checks_its_input(x):
    raise LookupError("mine")


def mentions_meta_tensors(x):
    raise RuntimeError("no meta tensors, please")


def writes_to_a_leaf(x):
    x.clone().requires_grad_().add_(1)


@pytest.mark.parametrize(
    "function",
    [
        checks_its_input,
        mentions_meta_tensors,
        writes_to_a_leaf,
        lambda x: {}[x.shape],
        lambda x, settings=Settings(): settings.missing,  # noqa: B008
        lambda x: x.shape[0] / 0,
        lambda x: x @ x,
        lambda x: x + x.T,
        lambda x: x.sum(5),
        lambda x: x[7],
        lambda x: x.view(4),
        lambda x: torch.cat([x, x.T]),
        lambda x: torch.relu(x, x),
        lambda x: torch.kron(x, "text"),
        lambda x: torch.inner(x, x.T),
        lambda x: x.sum().backward(),
        lambda x: x.item(),
        lambda: None,
    ],
)
def test_the_users_exception_arrives_as_eager_raises_it(function):
    with pytest.raises(Exception) as eager:
        function(X)
    with pytest.raises(eager.type) as ours:
        gradplan.compile_function(function, (X,))
    assert ours.type is eager.type


@pytest.mark.parametrize(("name", "broken"), [("Node", None), ("CONSTANTS", "text"), ("items_of", {}.pop)])
def test_a_bug_in_the_recorder_is_an_internal_error(name, broken, monkeypatch):
    monkeypatch.setattr(nodes, name, broken)
    with pytest.raises(gradplan.InternalError, match=r"(?s)test_blame.py:\d+: .*bug in gradplan") as caught:
        gradplan.compile_function(lambda x: (x + torch.ones(3)).sum() * torch.ones(()).exp(), (X,))
    assert not isinstance(caught.value, gradplan.CaptureError)


def test_a_result_of_another_shape_than_pytorchs_is_an_internal_error(monkeypatch):
    monkeypatch.setitem(shadows._SUBSTITUTES, "aten.relu.default", lambda given: given["self"].sum(0))
    with pytest.raises(gradplan.InternalError, match=r"aten\.relu"):
        gradplan.compile_function(torch.relu, (X,))


def test_the_operator_sweep_fails_on_an_internal_error(monkeypatch):
    tool = runpy.run_path(str(ROOT / "tools/check_operators.py"))
    monkeypatch.setattr(nodes, "Node", None)
    outcome = tool["check_entry"](tool["find_entries"](["sin"])[0], [torch.float64], count=1, seed=0)
    assert outcome.worst is tool["Verdict"].FAILED


def test_what_only_eager_can_run_is_a_refusal():
    with pytest.raises(gradplan.CaptureError, match=r"test_blame.py:\d+: .*histogram"):
        gradplan.compile_function(lambda x: torch.histogram(x, 2), (X,))


@pytest.mark.parametrize("swallowed", [(), RuntimeError])
def test_a_derivative_that_pytorch_cannot_take_without_data_is_a_refusal(swallowed):
    def function(x):
        product = torch.ones(2, 3).scatter_reduce(0, torch.zeros(2, 3, dtype=torch.int64), x, "prod")
        try:
            return torch.autograd.grad(product.sum(), x, create_graph=True)
        except swallowed:
            return x

    line = function.__code__.co_firstlineno + 3
    with pytest.raises(gradplan.CaptureError, match=rf"test_blame.py:{line}: .*without data") as caught:
        gradplan.compile_function(function, (X.clone().requires_grad_(),))
    assert caught.value.reason == "operator"


def uses_the_compilers_unknown_argument():
    index = torch.zeros(2, 3, dtype=torch.int64)
    gradplan.compile_function(lambda x: x.scatter_reduce(0, index, x, "prod"), (X,))


def needs_a_second_plan():
    gradplan.compile_function(torch.relu, (X,), max_plans=1)(X[0])


def returns_no_loss():
    gradplan.compile(nn.Linear(3, 2), (X,))


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (uses_the_compilers_unknown_argument, "operator"),
        (needs_a_second_plan, "too_many_plans"),
        (returns_no_loss, "usage"),
    ],
)
def test_a_refusal_has_a_reason_that_survives_pickling(attempt, reason):
    with pytest.raises(gradplan.CaptureError) as caught:
        attempt()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.reason) == (gradplan.CaptureError, str(caught.value), reason)


def test_the_docs_list_every_reason():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert set(listed) == set(typing.get_args(Reason))


def test_an_optimizer_of_other_parameters_is_refused():
    used, other = nn.Linear(3, 1), nn.Linear(3, 1)
    with pytest.raises(gradplan.CaptureError, match="updates nothing"):
        gradplan.compile(used, (X,), optimizer=torch.optim.Adam(other.parameters()), loss=torch.sum)


def test_a_step_that_only_updates_may_be_compiled_before_any_gradient():
    layer = nn.Linear(3, 1)
    optimizer, before = torch.optim.SGD(layer.parameters(), lr=1), layer.bias.item()
    update = gradplan.compile_function(lambda: optimizer.step(), optimizers=optimizer)
    layer(X).sum().backward()
    update()
    assert layer.bias.item() == pytest.approx(before - 2)


LIBRARY = """
import torch

class Layer(torch.nn.Linear):
    def forward(self, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return super().forward(x)
"""


@pytest.fixture
def library_layer():
    with installed_module("library", LIBRARY) as library:
        yield library.Layer(3, 1)


def test_each_way_out_of_a_line_in_a_library_can_be_taken(library_layer):
    def step(x):
        library_layer(x).sum().backward()

    with pytest.raises(gradplan.CaptureError, match=r"library\.py:7 \(called from") as caught:
        gradplan.jit(step, memory_budget="1MiB")(X)
    assert str(caught.value).count("replace={function: edited}") == 1
    assert "Or leave out memory_budget," in str(caught.value)

    in_eager = gradplan.jit(step)
    in_eager(X)
    assert "replace={function: edited}" in gradplan.explain(in_eager).eager_causes[0].why
    expected, library_layer.weight.grad = library_layer.weight.grad, None

    original = type(library_layer).forward
    gradplan.jit(step, memory_budget="1MiB", replace={original: nn.Linear.forward})(X)
    assert torch.equal(library_layer.weight.grad, expected)
    assert type(library_layer).forward is original


def test_a_replaced_method_keeps_its_self_on_other_threads(library_layer):
    seen = []

    def step(x):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(library_layer, X).result())
        return library_layer(x)

    gradplan.jit(step, replace={type(library_layer).forward: lambda self, x: x * 0})(X)
    assert torch.equal(seen[0], library_layer(X))


def test_the_users_own_line_gets_no_advice_for_libraries():
    def step(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return x * nn.Parameter(x)

    with pytest.raises(gradplan.CaptureError, match="leave out memory_budget and check_finite") as caught:
        gradplan.jit(step, memory_budget="1MiB", check_finite=True)(X)
    assert "library" not in str(caught.value)
