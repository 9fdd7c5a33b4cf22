"""Code that cannot be compiled is refused at its line, with a way out, and nothing is changed."""

import inspect
import itertools
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from random import gauss

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import rand
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

import gradplan
from following import assert_close

CASES = {}


def refused(reason, message):
    """The line at fault ends in `# here`."""

    def register(function):
        CASES[function.__name__] = function, reason, message
        return function

    return register


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.calls, self.history, self.generator = 0, [], np.random.default_rng(0)
        self.tickets = itertools.count()
        self.optimizer = torch.optim.Adam(self.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
        self.register_buffer("table", torch.zeros(4))
        self.row = self.table[:2]

    def forward(self, x):
        return self.layer(x)


@refused("data_dependence", "depends on a tensor's data.*torch.where")
def branch(net, x):
    if net(x).sum() > 0:  # here
        return x
    return -x


@refused("data_dependence", "depends on a tensor's data")
def branch_on_an_item(net, x):
    while x.sum().item() > 0:  # here
        x = x - 1


@refused("data_dependence", "this use of a number depends on a tensor's data")
def item_in_a_set(net, x):
    return x * (x.argmax().item() in {1, 3})  # here


@refused("data_dependence", "this text depends on a tensor's data")
def text_as_a_key(net, x):
    return x * {"1": 2}.get(str(x.argmax().item()), 1)  # here


@refused("data_dependence", "depends on a tensor's data")
def swallowed_refusal(net, x):
    try:
        return x * bool(x.any())  # here
    except Exception:
        return x


@refused("data_dependence", "shape of what this mask selects.*mask instead")
def mask(net, x):
    return net(x)[x > 0].sum()  # here


@refused("data_dependence", "shape of nonzero")
def nonzero(net, x):
    return torch.where(x > 0)  # here


@refused("data_dependence", "depends on a tensor's data")
def size_from_data(net, x):
    return torch.zeros((x > 0).sum())  # here


@refused("data_dependence", "slice.* depends on a tensor's data")
def slice_from_data(net, x):
    return x[: x.argmax()]  # here


@refused("data_dependence", "num_classes")
def classes_from_data(net, x):
    return F.one_hot(x.argmax(1))  # here


@refused("data_dependence", r"numpy\(\) depends")
def numpy(net, x):
    return x.detach().cpu().numpy()  # here


@refused("data_dependence", r"call .item\(\)")
def python_float(net, x):
    return float(x.sum())  # here


@refused("data_dependence", "depends on a tensor's data")
def legacy_constructor_of_items(net, x):
    return torch.Tensor([x.sum().item()])  # here


@refused("operator", r"aten\.\w*linalg_eig.* is not supported.*replace=")
def unknown_operator(net, x):
    return torch.linalg.eigvalsh(x.t() @ x)  # here


@refused("dtype", "int16.*not supported")
def unsupported_dtype(net, x):
    return x.short()  # here


@refused("side_effect", "changes 'calls' in Python.*buffer")
def counter(net, x):
    y = net(x)
    net.calls += 1  # here
    return y


@refused("side_effect", "changes 'history' in Python")
def history(net, x):
    net.history.append(net(x).sum().item())  # here
    return x


@refused("side_effect", "number that the step's last run has left")
def running_total(net, x):
    net.total = getattr(net, "total", 0.0) + x.sum().item()  # here


@refused("side_effect", "changes 'extra' in Python")
def layer_made_on_the_way(net, x):
    net.extra = nn.Tanh()  # here
    return net.extra(x)


TOTALS = {"calls": 0}
LOG = {}


@refused("side_effect", r"changes 'TOTALS\['calls'\]' in Python")
def global_counter(net, x):
    TOTALS["calls"] += 1  # here
    return x * TOTALS["calls"]


@refused("side_effect", r"changes 'LOG\[0\]' in Python")
def growing_dict(net, x):
    LOG[len(LOG)] = 1  # here
    return x


@refused("side_effect", "iterator")
def iterator(net, x):
    return x * next(net.tickets)  # here


@refused("side_effect", "iterator")
def iterator_beside_an_assignment(net, x):
    net.last = x + 1
    return x * next(net.tickets)  # here


@refused("side_effect", "Python's random generator.*torch.rand")
def python_random(net, x):
    return x * random.random()  # here


@refused("side_effect", "random generator")
def python_random_imported_by_name(net, x):
    return x * gauss(0, 1)  # here


@refused("side_effect", "NumPy's random generator")
def numpy_random(net, x):
    return x + torch.from_numpy(np.random.randn(4))  # here


@refused("side_effect", "NumPy's random generator")
def numpy_random_imported_by_name(net, x):
    return x if rand() < 0.999 else -x  # here


@refused("side_effect", "random generator 'generator'")
def own_numpy_generator(net, x):
    return x * net.generator.normal()  # here


@refused("side_effect", "another number in each run")
def unseeded_numpy_generator(net, x):
    return x * np.random.default_rng().normal()  # here


@refused("side_effect", "reseed")
def reseeding(net, x):
    torch.manual_seed(0)  # here


@refused("side_effect", "torch.Generator")
def torch_generator(net, x):
    return torch.randn(3, generator=torch.Generator())  # here


@refused("native_code", "address of a tensor's data.*replace=")
def pointer(net, x):
    return net.layer.weight.data_ptr()  # here


@refused("native_code", "address of a tensor's data.*replace=")
def native_code_takes_the_pointer(net, x):
    return torch.utils.dlpack.to_dlpack(x)  # here


@refused("optimizer", "changes '.*' in Python.*scheduler.* between calls")
def scheduler(net, x):
    net.scheduler.step()  # here


@refused("side_effect", "another optimizer in each run")
def optimizer_made_on_the_way(net, x):
    torch.optim.SGD(net.parameters()).step()  # here


@refused("autograd", "anomaly detection.*trace_nan")
def anomaly_detection(net, x):
    with torch.autograd.set_detect_anomaly(True):
        net(x).sum().backward()  # here


@refused("autograd", "changes a tensor from outside")
def backward_with_an_effect(net, x):
    class Counting(Function):
        @staticmethod
        def forward(ctx, v):
            return v + 0

        @staticmethod
        def backward(ctx, cotangent):
            net.table.add_(1)  # here
            return cotangent

    Counting.apply(net(x)).sum().backward()


@refused("autograd", "computes different things")
def backward_that_changes_its_mind(net, x):
    gains = [1.0, 2.0]

    class Fickle(Function):
        @staticmethod
        def forward(ctx, v):
            return v + 0

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * gains.pop()

    y = Fickle.apply(net(x)).sum()  # here
    y.backward(retain_graph=True)
    y.backward()


def python_state(net):
    generators = random.getstate(), np.random.get_state()[1].tolist(), net.generator.bit_generator.state
    optimizer = net.optimizer.state_dict(), net.scheduler.state_dict(), dict(vars(net.optimizer)).keys()
    return net.calls, net.history, list(net.children()), TOTALS, LOG, generators, optimizer


def line_at_fault(function):
    lines, first = inspect.getsourcelines(function)
    (index,) = [index for index, line in enumerate(lines) if line.rstrip().endswith("# here")]
    return first + index


@pytest.fixture
def worker():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool


@pytest.mark.parametrize("name", [each for each in CASES if "random" in each or each == "reseeding"])
def test_a_draw_is_refused_beside_other_threads_too(name, worker):
    test_refusal(name)


def test_other_threads_may_draw_meanwhile(worker, tmp_path):
    drawn = queue.SimpleQueue()  # which a dry run cannot look into

    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def function(x):
        drawn.put(worker.submit(draw).result())
        return x + 1

    gradplan.compile_function(function, torch.ones(1)).save(tmp_path / "a.gplan")
    numbers = [number for _ in range(drawn.qsize()) for number in drawn.get()] + list(draw())
    assert len(set(numbers)) == len(numbers) > 3


@pytest.mark.parametrize("name", CASES)
def test_refusal(name):
    function, reason, message = CASES[name]
    net = Net()
    before = repr(python_state(net))
    with pytest.raises(gradplan.CaptureError, match=message) as refusal:
        gradplan.compile_function(
            lambda x: function(net, x), (torch.randn(3, 4),), modules=net, optimizers=net.optimizer
        )
    assert str(refusal.value).startswith(f"{__file__}:{line_at_fault(function)}: ")
    assert refusal.value.reason == reason
    assert "gradplan.jit" in str(refusal.value)
    assert repr(python_state(net)) == before
    net(torch.randn(3, 4)).sum().backward()  # eager works as before


def compile_step(function, net, *inputs, **options):
    return gradplan.compile_function(function, inputs or (torch.randn(3, 4),), modules=net, **options)


def test_a_hyperparameter_set_inside_the_step():
    net = Net()

    def function(x):
        net.optimizer.param_groups[0]["lr"] *= 0.5

    with pytest.raises(gradplan.CaptureError, match=r"changes .*\['lr'\]' in Python"):
        compile_step(function, net, optimizers=net.optimizer)
    assert net.optimizer.param_groups[0]["lr"] == 0.001


def test_an_optimizer_that_searches_with_its_closure():
    net = Net()
    optimizer = torch.optim.LBFGS(net.parameters())

    def function(x):
        optimizer.step(lambda: net(x).sum().backward())

    with pytest.raises(gradplan.CaptureError, match="Compile the closure alone"):
        compile_step(function, net, optimizers=optimizer)


def test_a_write_to_memory_that_another_tensor_shares():
    net = Net()
    with pytest.raises(gradplan.CaptureError, match="writes to 'table', which shares its memory with 'row'"):
        compile_step(lambda x: net.table.add_(1).sum() + net.row, net)


def test_arguments_that_come_to_share_memory():
    def function(a, b):
        return a.add_(1) + b

    x = torch.zeros(4)
    step = gradplan.compile_function(function, (torch.zeros(3), torch.zeros(3)))
    with pytest.raises(
        gradplan.CaptureError, match="writes to 'a', which shares its memory with 'b'"
    ) as caught:
        step(x[1:], x[:3])
    assert caught.value.reason == "aliasing"
    assert not x.any()
    assert_close(step(x, x), torch.full((4,), 2.0))


def test_a_gradient_that_would_flow_on_into_eager_code():
    net = Net()
    with pytest.raises(gradplan.CaptureError, match="gradient of 'x' would go on into eager"):
        compile_step(lambda x: net(x).sum().backward(), net, net(torch.randn(3, 4)))


def test_a_second_derivative_through_once_differentiable_is_eagers_error():
    class Twice(Function):
        @staticmethod
        def forward(ctx, v):
            return 2 * v

        @staticmethod
        @once_differentiable
        def backward(ctx, cotangent):
            return 2 * cotangent

    def function(x):
        h = net(x)
        torch.autograd.grad(Twice.apply(h).sin().sum(), h, create_graph=True)[0].sum().backward()

    net = Net()
    with pytest.raises(RuntimeError, match="once_differentiable"):
        compile_step(function, net)


def test_a_result_that_hides_tensors_cannot_be_saved(tmp_path):
    x = torch.randn(3)
    step = gradplan.compile_function(lambda x: torch.distributions.Normal(x + 1, 1.0), (x,))
    assert_close(step(x).loc, x + 1)
    with pytest.raises(gradplan.CaptureError, match="returns a Normal"):
        step.save(tmp_path / "a.gplan")


def test_a_tensor_that_is_kept_out_of_reach():
    def function(x):
        threading.current_thread().smuggled = x + 1  # here

    with pytest.raises(gradplan.CaptureError, match=f":{line_at_fault(function)}: the step keeps this"):
        gradplan.compile_function(function, (torch.randn(3),))
    with pytest.raises(RuntimeError, match="holds no data"):
        vars(threading.current_thread()).pop("smuggled") * 2


def test_other_threads_run_eagerly_meanwhile(worker):
    def eagerly():
        other = nn.Linear(4, 1)
        torch.utils.checkpoint.checkpoint(
            other, torch.full((4,), random.choice([2.0])), use_reentrant=False
        ).backward()
        return other.weight.grad.tolist()

    def function(x):
        assert worker.submit(eagerly).result() == [[2.0] * 4]
        return x + 1

    worker.submit(eagerly).result()
    assert gradplan.compile_function(function, (torch.zeros(1),))(torch.zeros(1)) == 1


def doubling_extension(x):
    return x.data_ptr()


class WrappedExtension(Function):
    @staticmethod
    def forward(ctx, x):
        return x.data_ptr()


@torch.library.custom_op("gradplan_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


class UsesExtensions(nn.Module):
    kernel = staticmethod(doubling_extension)

    def __init__(self):
        super().__init__()
        self.own = doubling_extension

    def forward(self, x):
        x = self.own(self.kernel(doubling_extension(x)))
        return torch.ops.gradplan_tests.double(double(WrappedExtension.apply(x)))


def test_replace_names_an_equivalent_for_an_extension():
    module, x = UsesExtensions(), torch.randn(3)
    replace = dict.fromkeys((doubling_extension, WrappedExtension, double), lambda v: 2 * v)
    step = gradplan.compile_function(module, (x,), modules=module, replace=replace, max_plans=1)
    assert_close(step(x), 64 * x)
    assert module.own is module.kernel is doubling_extension
