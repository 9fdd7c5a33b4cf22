"""What the compiler lacks runs in PyTorch at a pause, within the same plan."""

import ctypes
import subprocess
import sys
import sysconfig
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gradplan
from against_eager import assert_as_in_eager, counts
from simulated_gpu import simulator  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)

whole = partial(gradplan.jit, memory_budget="1GiB")  # so nothing may run in eager
CALLS = 3


def training(middle, order=1):
    """Trains the layers on either side of `middle`, with a gradient penalty for each further order."""

    def script(wrap):
        first, last = nn.Linear(4, 4).double(), nn.Linear(4, 1).double()
        parameters = [*first.parameters(), *last.parameters()]
        optimizer = torch.optim.SGD(parameters, 0.01)

        @wrap
        def step(x):
            x = x.clone().requires_grad_()
            hidden = first(x)
            loss = last(middle(hidden).tanh() + hidden).square().mean()
            for _ in range(order - 1):
                loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [[step(torch.randn(4, 4).double()) for _ in range(CALLS)], parameters]

    return script


@torch.library.custom_op("host_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) ** 3)


cube.register_autograd(
    lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("host_tests::tally", mutates_args=("total",))
def tally(x: torch.Tensor, total: torch.Tensor) -> None:
    total.numpy()[:] += x.numpy(force=True).sum(0)


def symmetric_root(x):
    values, vectors = torch.linalg.eigh(x @ x.T + torch.eye(4))
    return vectors * values.sqrt() @ vectors.T


OPERATORS = {
    "matrix_exp": torch.linalg.matrix_exp,
    "eigh": symmetric_root,
    "one_of_several_results": lambda x: torch.linalg.svd(x).S * x,
    "twice": lambda x: torch.linalg.matrix_exp(torch.linalg.matrix_exp(x / 4).T / 4),
    "custom_op": cube,
    "sparse_operand": partial(torch.sparse.mm, torch.eye(4).double().roll(1, 0).to_sparse()),
}


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_has_its_derivatives(name, order):
    step = assert_as_in_eager(training(OPERATORS[name], order), whole)
    assert counts(step) == (1, CALLS, 0)
    assert gradplan.explain(step).plans[0].pauses


def test_hooks_on_either_side_see_and_change_the_gradient():
    seen = []

    def middle(x):
        x.register_hook(lambda grad: seen.append(grad.sum().item()))
        y = torch.linalg.matrix_exp(x)
        y.register_hook(lambda grad: 2 * grad)
        return y

    assert_as_in_eager(training(middle), whole)
    assert_close(seen[CALLS:], seen[:CALLS])


def test_a_hook_changes_the_gradient_of_an_operand_once():
    def middle(x):
        (y := x.sin()).register_hook(lambda grad: 3 * grad)
        return torch.linalg.matrix_exp(y)

    assert_as_in_eager(training(middle), whole)


def test_an_operator_writes_to_state_and_in_place():
    def script(wrap):
        total, rows = torch.zeros(3), torch.rand(3, 3)

        @wrap
        def step(x):
            total.mul_(0.5)
            tally(x * 2, total)
            result = torch.linalg.matrix_exp(rows).mul_(2)
            torch.linalg.eigvalsh(x @ x.T, out=rows[1])
            return total + result[0]

        return [step(torch.randn(3, 3)) for _ in range(CALLS)], total, rows

    assert counts(assert_as_in_eager(script, whole)) == (1, CALLS, 0)


def test_its_error_is_raised_where_python_calls_it():
    @whole
    def step(x):
        try:
            return torch.linalg.eigvalsh(2 * x)
        except torch.linalg.LinAlgError:
            return x.new_zeros(3)

    assert_close(step(torch.eye(3)), torch.full((3,), 2.0))
    assert_close(step(torch.full((3, 3), torch.nan)), torch.zeros(3))


def test_bad_data_after_it_leaves_what_it_wrote_untouched():
    total = torch.zeros(3)

    @whole
    def step(x, label):
        tally(x, total)
        return F.cross_entropy(x + total, label)

    step(torch.ones(2, 3), torch.tensor([0, 1]))
    with pytest.raises(gradplan.DataError):
        step(torch.ones(2, 3), torch.tensor([0, 7]))
    assert total.tolist() == [2, 2, 2]


def test_a_new_path_after_it_is_differentiated_in_eager():
    calls = iter(range(2 * CALLS))

    def middle(x):
        y = torch.linalg.matrix_exp(x)
        return y.sin() if next(calls) % CALLS == 1 else y

    assert counts(assert_as_in_eager(training(middle, 2))) == (1, CALLS - 1, 1)


def test_a_result_stays_differentiable_after_the_call():
    def script(wrap):
        weight = torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
        function = wrap(lambda x: torch.linalg.matrix_exp(x @ weight).sin())
        for _ in range(CALLS):
            x = torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
            torch.autograd.grad(function(x).sum(), x, create_graph=True)[0].square().sum().backward()
        return weight.grad

    assert counts(assert_as_in_eager(script)) == (1, CALLS, 0)


def test_a_view_that_only_pytorch_can_take_goes_to_eager():
    def script(wrap):
        @wrap
        def step(x):
            y = x * 2
            y.view(torch.int16)[:, 1::2].fill_(0)
            return y

        return step(torch.randn(3, 3))

    assert counts(assert_as_in_eager(script)) == (0, 0, 1)


def test_under_torch_func_it_goes_to_eager():
    def script(wrap):
        return wrap(torch.func.jacrev(lambda x: torch.linalg.qr(2 * x).Q.sum()))(torch.randn(3, 3))

    assert counts(assert_as_in_eager(script)) == (0, 0, 1)


def test_ahead_of_time_it_is_refused():
    with pytest.raises(gradplan.CaptureError, match="linalg_matrix_exp"):
        gradplan.compile_function(torch.linalg.matrix_exp, (torch.eye(3),))


# Shapes from data

MASK = torch.tensor([True, False, True, True])


def written_through_mask(x):
    y = x.clone()
    y[x[:, 0] > x[:, 0].min()] = x[:3].cos()
    return y


SHAPES = {
    "mask": lambda x: x[x > x.median()].sum() * x,
    "rows": lambda x: x[MASK, 1:].mean() * x,
    "masked_select": lambda x: x.masked_select(x > x.median()).prod() * x,
    "write": written_through_mask,
    "nonzero": lambda x: x[torch.where(x > x.median())].mean() * x,
    "unique": lambda x: x[torch.unique(x.argsort(0)[:, 0] // 2)].sum() * x,
    "repeat_interleave": lambda x: x.repeat_interleave(x[0].argsort(), 0).mean(0) * x,
    "slice": lambda x: x[: (x > x.median()).sum() // 4].sum(0) * x,
    "size": lambda x: x.narrow(1, 0, (x > x.median()).sum() // 4).sum() * x,
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_from_data_is_read(name):
    assert counts(assert_as_in_eager(training(SHAPES[name], 2), whole)) == (1, CALLS, 0)


def test_each_count_is_a_path_of_its_own():
    def script(wrap):
        step = wrap(lambda x: (x * 2)[x > 0].sum())
        return [step(torch.arange(6.0) - shift) for shift in (1, 3, 1, 3, 9, 9, 1)]

    assert counts(assert_as_in_eager(script)) == (3, 5, 2)


# Custom functions whose backward is no pure function


def function_with(backward):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, state):
            ctx.save_for_backward(x, state)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            x, state = ctx.saved_tensors
            return backward(grad * x.cos(), state), None

    return Sine.apply


BACKWARDS = {
    "reads": lambda grad, _: grad / max(1e-3, grad.norm().item()),
    "lacks": lambda grad, _: torch.linalg.matrix_exp(grad) - torch.eye(4),
    "writes_what_it_saved": lambda grad, state: grad * state.data.mul_(0.9),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_a_backward_may_do_anything(name):
    def script(wrap):
        state, function = torch.ones(4), function_with(BACKWARDS[name])
        return training(lambda x: function(x, state))(wrap), state

    assert counts(assert_as_in_eager(script, whole)) == (1, CALLS, 0)


def test_ahead_of_time_a_write_to_saved_state_is_refused():
    state, function = torch.ones(4), function_with(BACKWARDS["writes_what_it_saved"])
    weight = torch.ones(4, requires_grad=True)
    with pytest.raises(gradplan.CaptureError, match="changes a tensor from outside"):
        gradplan.compile_function(lambda x: function(x * weight, state).sum().backward(), (torch.ones(4),))


def test_a_checkpoint_written_by_hand_calls_backward():
    class Checkpoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, x):
            ctx.layer, ctx.x = layer, x.detach()
            return layer(x)

        @staticmethod
        def backward(ctx, grad):
            x = ctx.x.requires_grad_()
            with torch.enable_grad():
                ctx.layer(x).backward(grad)
            return None, x.grad

    def script(wrap):
        layer = nn.Linear(4, 4).double()
        return training(partial(Checkpoint.apply, layer))(wrap), layer.weight.grad

    assert counts(assert_as_in_eager(script, whole)) == (1, CALLS, 0)


# Extensions

SOURCE = """
void scale(const double *x, const double *y, double *out, long n) { while (n--) out[n] = x[n] * y[n]; }
void count(double *calls) { ++*calls; }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "kernels.so"
    compiler = sysconfig.get_config_var("CC").split()[0] if sys.platform == "linux" else "cc"
    subprocess.run([compiler, "-shared", "-fPIC", "-xc", "-", "-o", path], input=SOURCE.encode(), check=True)
    return ctypes.CDLL(str(path))


def address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def product_from(library, locate):
    """As StyleGAN2's extensions are written: the backward applies a Function too."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y, calls):
            ctx.save_for_backward(x, y)
            ctx.calls, x, y = calls, x.contiguous(), y.contiguous()
            out = torch.empty_like(x)
            library.scale(locate(x), locate(y), locate(out), ctypes.c_long(x.numel()))
            library.count(locate(calls))
            return out

        @staticmethod
        def backward(ctx, grad):
            x, y = ctx.saved_tensors
            return Product.apply(grad, y, ctx.calls), Product.apply(grad, x, ctx.calls), None

    return Product.apply


@pytest.mark.parametrize("order", [1, 2])
def test_an_extension_behind_a_function_runs_at_a_pause(library, order):
    def script(wrap):
        calls, product = torch.zeros(1).double(), product_from(library, address)
        return training(lambda x: product(x, x.T.cos(), calls), order)(wrap), calls

    assert counts(assert_as_in_eager(script, whole)) == (1, CALLS, 0)


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("rebinds", [False, True])
def test_a_backward_sees_the_data_that_a_saved_tensor_has_by_then(library, is_native, rebinds):
    def script(wrap):
        calls, state = torch.zeros(1).double(), torch.ones(4, 4).double()
        product, sine = product_from(library, address), function_with(torch.mul)

        def middle(x):
            y = product(x, state, calls) if is_native else sine(x, state)
            if rebinds:
                state.data = state * 0.5
            else:
                state.data.mul_(0.5)
            return y

        return training(middle)(wrap)

    assert_as_in_eager(script)


def test_state_that_an_extension_and_a_backward_both_write_gets_each_write_once(library):
    def script(wrap):
        calls, product = torch.zeros(1).double(), product_from(library, address)
        sine = function_with(lambda grad, state: grad + 0 * state.data.add_(0.25))
        return training(lambda x: sine(product(x, x, calls), calls))(wrap), calls

    assert counts(assert_as_in_eager(script, whole)) == (1, CALLS, 0)


def test_one_that_its_code_hides_is_found_when_it_runs(library):
    def script(wrap):
        calls, product = torch.zeros(1).double(), product_from(library, partial(address))
        return training(lambda x: product(x, x, calls))(wrap), calls

    assert counts(assert_as_in_eager(script)) == (1, CALLS - 2, 2)


def test_one_that_finds_a_tensor_by_itself_sees_it_up_to_date(library):
    def script(wrap):
        factor = torch.ones(4, 4).double()

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                out = torch.empty_like(x)
                library.scale(address(x), address(factor), address(out), ctypes.c_long(x.numel()))
                return out

            @staticmethod
            def backward(ctx, grad):
                return grad * factor

        return training(lambda x: Scale.apply(x + factor.mul_(0.5)))(wrap)

    step = assert_as_in_eager(script)
    assert "was not given" in gradplan.explain(step).eager_causes[0].why


@pytest.mark.cuda
@pytest.mark.parametrize("middle", [torch.linalg.matrix_exp, SHAPES["mask"]])
def test_a_plan_for_the_gpu_pauses_too(simulator, middle):
    assert counts(assert_as_in_eager(training(middle, 2), whole(target="cuda"))) == (1, CALLS, 0)


LACKED_ARGUMENTS = {
    "product": lambda x, n: x.scatter_reduce(0, n, x.sin(), "prod"),
    "integers": lambda x, n: x * (n @ n.T),
    "frequencies": lambda x, n: F.embedding(n, x, scale_grad_by_freq=True),
}


@pytest.mark.parametrize("name", LACKED_ARGUMENTS)
def test_an_argument_that_the_compiler_lacks_stops_no_step(name):
    def script(wrap):
        step = wrap(lambda x, n: torch.autograd.grad(LACKED_ARGUMENTS[name](x * 2, n).sin().sum(), x))
        return [step(torch.randn(9, 9, requires_grad=True), torch.randint(9, (9, 9))) for _ in range(3)]

    assert counts(assert_as_in_eager(script)) == (1, 3, 0)


def with_a_backward_that_keeps(use):
    def script(wrap):
        kept, layer = [], nn.Linear(4, 4)

        class Keeps(torch.autograd.Function):
            @staticmethod
            def forward(ctx, y):
                return y.clone()

            @staticmethod
            def backward(ctx, gradient):
                kept.extend([gradient, gradient * 2])
                return gradient

        def step(x):
            kept.clear()
            layer.zero_grad()
            for _ in range(3):
                x = Keeps.apply(layer(x).tanh())
            x.sum().backward()
            return use(kept)

        step = wrap(step)
        return [(step(torch.randn(4)), *kept, layer.weight.grad) for _ in range(4)]

    return script


@pytest.mark.parametrize("use", [lambda kept: None, sum, lambda kept: kept[3].tolist()])
def test_a_backward_may_leave_tensors_behind(use):
    step = assert_as_in_eager(with_a_backward_that_keeps(use))
    assert gradplan.explain(step).compiled_calls == 4


def test_compile_refuses_what_a_backward_leaves_behind():
    def wrap(step):
        return gradplan.compile_function(step, torch.ones(4))

    with pytest.raises(gradplan.CaptureError, match=r"left behind|gradplan\.jit"):
        with_a_backward_that_keeps(sum)(wrap)
