"""Each operator's value, buffers and first two derivatives, against PyTorch in float64."""

import pytest
import torch
from torch import nn

from backends import BACKENDS, Model, describe
from operator_cases import CASES


def make_layers(case):
    """The case's layers, moved away from initial values that could hide a fault."""
    layers = nn.ModuleDict({name: make() for name, make in case.layers.items()}).train(case.training)
    for tensor in layers.state_dict().values():
        tensor += torch.rand_like(tensor) / 4 if tensor.is_floating_point() else 2
    return layers


def eager(case, layers, dtype):
    """The case's result and the values to differentiate it by, with `dtype` in the place of float32."""
    inputs = {
        name: x.detach().to(dtype if x.dtype == torch.float32 else x.dtype).requires_grad_(x.requires_grad)
        for name, x in case.inputs.items()
    }
    layers.to(torch.float64 if any(x.dtype == torch.float64 for x in inputs.values()) else dtype)
    torch.set_default_dtype(dtype)
    try:
        y = case.forward(layers, **inputs)
    finally:
        torch.set_default_dtype(torch.float32)
    return y, {name: x for name, x in inputs.items() if x.requires_grad} | dict(layers.named_parameters())


def gradients(of, scalar, leaves):
    """The nodes that differentiate the node `of` by each leaf, and their values."""
    nodes = [{"name": f"d{of}/d{leaf}", "op": "grad", "args": [of, leaf]} for leaf in leaves]
    values = torch.autograd.grad(scalar, list(leaves.values()), create_graph=True)
    return nodes, {node["name"]: value for node, value in zip(nodes, values, strict=True)}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_operator_matches_pytorch(name, backend, tmp_path):
    case = CASES[name]
    torch.manual_seed(0)
    expected_dtype = eager(case, make_layers(case), torch.float32)[0].dtype
    layers = make_layers(case)
    before = {key: tensor.clone() for key, tensor in layers.state_dict().items()}
    y, leaves = eager(case, layers, torch.float64)

    graph, inputs, expected = list(case.graph), dict(case.inputs), {"y": y}
    if case.order >= 1 and y.requires_grad:
        probe = inputs["probe"] = torch.rand(y.shape) + 0.5
        # The sine gives even a linear operator a second derivative.
        bend = "sin" if case.order == 2 else "neg"
        graph += [
            {"name": "bent", "op": bend, "args": ["y"]},
            {"op": "mul", "args": ["bent", "probe"]},
            {"name": "score", "op": "sum"},
        ]
        nodes, slopes = gradients("score", (getattr(torch, bend)(y) * probe).sum(), leaves)
        graph += nodes
        expected |= slopes
        if not any(slope.any() for slope in slopes.values()):
            expected["probe"] = probe  # Or else a plan would not take it as an input.
        if case.order == 2:
            first = nodes[0]["name"]
            graph += [{"op": "square", "args": [first]}, {"name": "penalty", "op": "sum"}]
            nodes, curvatures = gradients("penalty", slopes[first].square().sum(), leaves)
            graph += nodes
            expected |= curvatures

    entries = {"run": {"training": case.training, "outputs": list(expected)}}
    model = Model(backend, tmp_path, describe(inputs, graph, entries))
    outputs, state = model(inputs, before)
    model.assert_matches(outputs, expected)
    # A plan leaves out state that it never touches.
    model.assert_matches(before | state, layers.state_dict())
    assert backend == "reference" or outputs["y"].dtype == expected_dtype
