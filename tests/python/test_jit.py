"""What `jit` promises of its plans, errors and memory. test_jit_scripts.py has whole scripts."""

import copy
import gc
import inspect
import pickle
import re
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import gradplan

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")


class Training:
    def __init__(self, dropout=0.0, optimizer=torch.optim.Adam):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 3))
        self.optimizer = optimizer(self.model.parameters(), lr=0.05)
        self.x, self.label = torch.randn(24, 4), torch.randint(3, (24,))

    def loss(self, rows=None):
        return F.cross_entropy(self.model(self.x[:rows]), self.label[:rows])

    def descend(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss

    def state(self):
        return copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()["state"]])


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def counts(step):
    report = gradplan.explain(step)
    return len(report.plans), report.compiled_calls, report.eager_calls


# Plans


def test_the_first_path_is_compiled_at_once_and_another_when_it_comes_again():
    t = Training()
    step = gradplan.jit(lambda rows: t.descend(t.loss(rows)))
    seen = []
    for rows in (24, 24, 8, 8, 24, 8):
        step(rows)
        seen.append(counts(step))
    assert seen == [(1, 1, 0), (1, 2, 0), (1, 2, 1), (2, 3, 1), (2, 4, 1), (2, 5, 1)]


def test_a_number_that_changes_becomes_an_input_of_one_plan():
    t, reference = Training(), Training()
    step = gradplan.jit(lambda gain: t.descend(gain * t.loss()), max_plans=1)
    for gain in (0.5, 0.25, 2.0, 3.0):
        assert_close(step(gain), reference.descend(gain * reference.loss()))
    assert counts(step) == (1, 4, 0)


def test_paths_that_never_repeat_run_in_eager_with_one_warning():
    step = gradplan.jit(lambda x: x.sin().sum(), max_plans=2)
    with pytest.warns(UserWarning, match=r"test_jit.py:\d+: the step has 2 plans.*shape of x") as caught:
        for size in (1, 2, 2, 3, 3, 4, 4, 1):
            assert_close(step(torch.ones(size)), torch.ones(size).sin().sum())
    assert len(caught) == 1
    assert counts(step) == (2, 3, 5)


def test_a_step_that_only_ever_takes_new_paths_warns_once():
    step = gradplan.jit(lambda x: sum(each.sin() for each in x), max_plans=4)
    with pytest.warns(UserWarning, match=r"test_jit.py:\d+: .*new paths, for the shape of x") as caught:
        for size in range(1, 12):
            step(torch.ones(size))
    assert len(caught) == 1


def test_one_plan_serves_a_slice_that_moves_along_the_data():
    t, reference = Training(), Training()

    def train(t, start):
        label = t.label[start : start + 5]
        return t.descend(F.cross_entropy(t.model(t.x[start : start + 5]), label)), label

    step = gradplan.jit(train)
    for start in range(0, 24, 5):
        loss, label = step(t, start)
        assert_close((loss, label), train(reference, start))
        assert label.data_ptr() == t.label[start:].data_ptr()
    assert counts(step) == (1, 4, 1)  # the last batch is short


def test_a_step_that_keeps_running_in_eager_says_so_once(caplog):
    step = gradplan.jit(lambda x: x.clone().apply_(abs))
    for _ in range(4):
        step(torch.eye(2))
    (record,) = (each for each in caplog.records if each.levelname == "WARNING")
    assert re.search(r"in eager.*test_jit.py:\d+: .*a tensor's apply_", record.getMessage())


def test_with_a_budget_every_call_is_a_plan_or_a_refusal():
    t = Training()
    step = gradplan.jit(lambda rows: t.descend(t.loss(rows)).item(), memory_budget="1MiB")
    for rows in (24, 8, 5):
        step(rows)
    assert counts(step) == (3, 3, 0)

    before, where = t.state(), next_line()
    refused = gradplan.jit(lambda: t.descend(t.loss()) * t.x.data_ptr(), memory_budget="1MiB")
    with pytest.raises(gradplan.CaptureError, match=f"^{where}: .*address"):
        refused()
    assert_close(t.state(), before, rtol=0, atol=0)


def test_a_large_call_on_a_new_path_is_compiled_and_never_finished_in_eager():
    step = gradplan.jit(lambda x, sign: (x[:, None] * x).sum() if sign else (x[:, None] + x).sum())
    x = torch.ones(20_000)  # 1.5 GiB in eager
    assert [step(x, sign).item() for sign in (True, False)] == pytest.approx([4e8, 8e8], rel=1e-3)
    assert counts(step) == (2, 2, 0)


def test_a_read_after_the_update_costs_no_memory():
    peaks = []
    for read in (lambda loss: loss, lambda loss: loss.item()):
        t = Training()
        t.x, t.label = t.x.repeat(100, 1), t.label.repeat(100)

        @gradplan.jit
        def step(t, read):
            loss = t.descend(t.loss())
            t.optimizer.zero_grad()
            return read(loss)

        step(t, read)
        peaks.append(gradplan.explain(step).peak_bytes)
    assert peaks[1] <= 1.03 * peaks[0]


@pytest.mark.parametrize("options", [{}, {"memory_budget": "1MiB"}])
def test_many_reads_on_a_new_path_do_not_each_compile_the_model(options, monkeypatch):
    def train(model, x):
        spreads = []
        for layer in model:
            x = layer(x).tanh()
            spreads.append(x.std().item())
        x.square().sum().backward()
        return spreads, [each.grad.norm().item() for each in model.parameters()]

    model, x = nn.Sequential(*(nn.Linear(12, 12) for _ in range(10))), torch.randn(8, 12)
    expected, products = train(copy.deepcopy(model), x), []
    compile_plan = gradplan._cache.plan_for

    def counting(state, entries, settings):
        products.extend(node for node in entries[0]["nodes"] if node["op"] == "aten.linear.default")
        return compile_plan(state, entries, settings)

    monkeypatch.setattr(gradplan._cache, "plan_for", counting)
    step = gradplan.jit(train, **options)
    assert_close(step(model, x), expected, rtol=1e-4, atol=1e-6)
    assert counts(step) == (1, 1, 0)
    assert len(products) <= 4 * len(model)


def test_a_write_pauses_only_for_memory_that_numpy_can_reach(tmp_path):
    torch.save(torch.ones(100), tmp_path / "state.pt")
    loaded, exported = torch.load(tmp_path / "state.pt"), torch.ones(100)
    arrays = [exported.numpy(), np.ones(100, np.float32)]
    pauses = []
    for state in (loaded, exported, torch.from_numpy(arrays[1])):
        step = gradplan.jit(lambda state: state.mul_(2))
        assert step(state).tolist() == [2.0] * 100
        pauses.append(len(gradplan.explain(step).plans[0].pauses))
    assert pauses == [0, 1, 1]


def test_explain_names_the_lines_of_pauses_and_of_what_runs_in_eager():
    lines = []

    @gradplan.jit
    def step(x, applies):
        lines.append(next_line())
        scale = (x @ x).sum().item()
        lines.append(next_line())
        return scale * (x.apply_(abs) if applies else x)

    for applies in (False, False, True, True, True):
        step(torch.eye(16), applies)
    report = gradplan.explain(step)
    (plan,) = report.plans
    assert (plan.why, plan.calls, plan.pauses) == ("the first call", 2, lines[:1])
    assert report.eager_causes[0].where == lines[1]
    assert "a tensor's apply_" in report.eager_causes[0].why
    assert report.peak_bytes == plan.peak_bytes > 0
    assert report.python_seconds > 0 < report.compile_seconds
    assert "5 calls, 2 compiled and 3 in eager" in str(report)
    assert all(line in str(report) for line in lines)
    with pytest.raises(TypeError, match="explain takes"):
        gradplan.explain(len)


@pytest.mark.parametrize("then", ["replaces it", "reads it first"])
def test_a_backward_pass_adds_to_a_gradient_that_is_held_under_another_name(then):
    weight, held = torch.ones(3, requires_grad=True), torch.ones(3)

    @gradplan.jit
    def step():
        weight.square().sum().backward()
        if then == "replaces it":
            weight.grad = None
            return None
        return held + 0, weight.grad + 0

    weight.grad = held
    results = step()
    assert all(each.tolist() == [3.0] * 3 for each in (held, *(results or ())))


# Random numbers


@pytest.mark.parametrize("options", [{}, {"memory_budget": "1MiB"}])
def test_a_seeded_run_repeats_bit_for_bit(options):
    def run():
        t = Training(dropout=0.5)
        step = gradplan.jit(lambda rows: t.descend(t.loss(rows)), **options)
        return [step(rows) for rows in (24, 8, 8, 24)]

    assert_close(run(), run(), rtol=0, atol=0)


def test_what_python_has_read_of_a_draw_stays_true_when_the_call_goes_on_in_eager():
    @gradplan.jit
    def step(x, leaves):
        kept = F.dropout(x, 0.5) + torch.randn_like(x)
        total = kept.sum().item()
        return total, kept.flip(0) if leaves else kept

    for leaves in (False, True):
        total, kept = step(torch.ones(500), leaves)
        assert kept.sum().item() == pytest.approx(total, abs=1e-3)
    assert counts(step) == (1, 1, 1)


# Errors


def test_after_bad_data_the_tensors_are_as_they_were_and_a_kept_one_raises_again():
    t, losses = Training(), []
    step = gradplan.jit(lambda: losses.append(t.descend(t.loss())))
    step()
    before, t.label[3] = t.state(), 9
    with pytest.raises(gradplan.DataError, match=r"test_jit.py:\d+: .*9"):
        step()
    assert_close(t.state(), before, rtol=0, atol=0)
    with pytest.raises(gradplan.DataError, match=r"test_jit.py:\d+: .*9"):
        losses[1] + 1
    t.label[3] = 0
    step()
    assert losses[2].isfinite()


@pytest.mark.parametrize("options", [{}, {"memory_budget": "1MiB"}])
@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_an_exception_arrives_as_itself_after_all_that_came_before_it(kind, options):
    def train(t):
        t.descend(t.loss())
        raise kind("ours")

    t, reference = Training(), Training()
    for function, each in (gradplan.jit(train, **options), t), (train, reference):
        with pytest.raises(kind, match="ours"):
            function(each)
    assert_close(t.state(), reference.state())


def test_an_interrupt_while_compiling_ends_the_call_and_changes_nothing(monkeypatch):
    t, compilations = Training(), []
    step, before = gradplan.jit(lambda: t.descend(t.loss()).item(), memory_budget="1MiB"), t.state()

    def interrupted(*args):
        compilations.append(args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gradplan._cache, "plan_for", interrupted)
        step()
    assert len(compilations) == 1
    assert_close(t.state(), before, rtol=0, atol=0)
    assert step() == pytest.approx(Training().loss().item())


def test_an_option_is_checked_where_it_is_given():
    with pytest.raises(TypeError, match="did you mean 'memory_budget'"):
        gradplan.jit(memory_budgt=1)
    with pytest.raises(TypeError, match="jit takes a function or a module"):
        gradplan.jit(nn.Linear)


# What may be compiled


class Gain:
    def __init__(self, value):
        self.value = torch.tensor(value)

    @gradplan.jit
    def apply(self, x):
        """Scales it."""
        return self.value * x


def test_a_method_serves_every_instance_with_one_plan():
    x = torch.ones(3)
    assert_close([Gain(2.0).apply(x), Gain(3.0).apply(x)], [2 * x, 3 * x])
    assert counts(Gain(1.0).apply) == (1, 2, 0)
    assert (Gain.apply.__name__, Gain.apply.__doc__) == ("apply", "Scales it.")
    assert pickle.loads(pickle.dumps(Gain.apply)) is Gain.apply


def test_a_step_within_a_step_is_a_part_of_its_plan():
    inner = gradplan.jit(lambda x: x.sin())
    outer = gradplan.jit(lambda x: inner(x) * inner(2 * x))
    x = torch.rand(5)
    assert_close(outer(x), x.sin() * (2 * x).sin())
    assert (counts(outer), counts(inner)) == ((1, 1, 0), (0, 0, 0))


def test_a_module_stays_itself_and_trains_in_an_eager_loop():
    t, reference = Training(), Training()
    assert gradplan.jit(t.model) is t.model
    for _ in range(3):
        assert_close(t.descend(t.loss()), reference.descend(reference.loss()))
    assert_close(t.state(), reference.state())
    assert counts(t.model) == (1, 3, 0)
    for twin in (copy.deepcopy(t.model), pickle.loads(pickle.dumps(t.model))):
        twin[0].weight.data.zero_()
        assert_close(twin(t.x), twin(torch.zeros_like(t.x)))
    assert_close(t.loss(), reference.loss())


@pytest.mark.parametrize("options", [{}, {"memory_budget": "1MiB"}, {"frozen": True}])
def test_a_later_backward_pass_is_compiled_to_any_order_with_the_same_draws(options):
    weight, x = torch.randn(16, 16, requires_grad=True), torch.randn(8, 16, requires_grad=True)

    def forward(x, mask=None):
        mask = F.dropout(torch.ones_like(x), 0.5) if mask is None else mask
        return (x @ weight * mask).sin(), mask

    def derivatives(y):
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), weight)

    step = gradplan.jit(forward, **options)
    for _ in range(3):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y, mask = step(x)
            got = derivatives(y)
        assert_close(got, derivatives(forward(x, mask)[0]), rtol=1e-4, atol=1e-3)
    assert "aten::mm" not in {each.name for each in profile.events()}


class Lazy(Mapping):
    __len__ = __iter__ = __getitem__ = None


def test_an_argument_or_a_result_may_be_any_object():
    ring = SimpleNamespace(gain=torch.tensor(2.0), lazy=Lazy(), data=list(range(10**5)))
    ring.next = [ring, ring]
    step = gradplan.jit(lambda ring, x: (ring, ring.next[0].gain * x))
    for size in (2, 3, 3):
        assert step(ring, torch.ones(size))[1].tolist() == [2.0] * size


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_backward_hook_on_a_module_is_compiled(register):
    def train(t):
        seen = []

        def hook(module, gradients, *_):
            seen.append(gradients[0])
            return (0.5 * gradients[0],)

        getattr(t.model[1], register)(hook)
        return seen, lambda: t.descend(t.loss())

    t, reference = (Training(optimizer=torch.optim.SGD) for _ in range(2))
    (seen, step), (expected, eager) = train(t), train(reference)
    step = gradplan.jit(step)
    assert_close([step(), step()], [eager(), eager()])
    assert_close((seen, t.state()), (expected, reference.state()))
    assert counts(step) == (1, 2, 0)


def test_a_step_may_fetch_its_own_batches_from_a_loader():
    def train(wrap):
        t = Training()
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(t.x, t.label), 6, shuffle=True)

        def epoch():
            return [t.descend(F.cross_entropy(t.model(x), label)).item() for x, label in loader]

        epoch = wrap(epoch)
        return [epoch(), epoch()], epoch

    (losses, step), (expected, _) = train(gradplan.jit), train(lambda each: each)
    assert_close(losses, expected, rtol=1e-4, atol=1e-5)
    assert counts(step) == (1, 2, 0)


def test_a_first_call_may_import_the_rest_of_pytorch():
    script = """
import torch, gradplan
layer = torch.nn.Linear(3, 3)
step = gradplan.jit(lambda x: layer(x).sum().backward(), memory_budget="1MiB")
step(torch.ones(2, 3))
is_compiling = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager", fullgraph=True)
assert is_compiling(layer.bias.grad).tolist() == [3, 3, 3]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_profiler_sees_the_optimizers_step():
    t = Training()
    step = gradplan.jit(lambda: t.descend(t.loss()))
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    assert "Optimizer.step#Adam.step" in {each.name for each in profile.events()}
    assert counts(step) == (1, 2, 0)


def test_code_that_tests_for_the_exact_class_gets_eagers_answer():
    step = gradplan.jit(lambda x: [type(x + 1) is torch.Tensor, type(x + 1) == torch.Tensor])  # noqa: E721
    assert [step(torch.ones(2)), step(torch.ones(2))] == [[True, True]] * 2


# Threads and memory


def test_threads_may_call_one_step_while_others_run_eager_code():
    total, is_done = torch.zeros(()), threading.Event()
    step = gradplan.jit(lambda x: total.add_((x @ x).sum()).item())

    def train_eagerly():
        t = Training()
        while not is_done.is_set():
            assert type(t.descend(t.loss())) is torch.Tensor

    with ThreadPoolExecutor(4) as pool:
        eager = pool.submit(train_eagerly)
        try:
            sums = sorted(pool.map(step, [torch.eye(16)] * 30))
        finally:
            is_done.set()
        eager.result()
    assert sums == [16.0 * count for count in range(1, 31)]


def test_another_thread_may_use_a_tensor_that_the_step_gives_it():
    with ThreadPoolExecutor(1) as pool:
        step = gradplan.jit(lambda x: pool.submit(lambda y: y.sum().item(), 2 * x).result())
        assert [step(torch.ones(3)), step(torch.ones(3) * 2)] == [6, 12]
    assert sys.getprofile() is None


@pytest.mark.parametrize("rows", [24, 8], ids=["compiled", "in eager"])
def test_a_step_keeps_no_argument_or_result_alive(rows):
    t = Training()
    step = gradplan.jit(lambda x: t.descend(t.model(x).square().mean()).detach())
    step(t.x.clone())
    x = t.x[:rows].clone()
    gc.disable()
    try:
        references = [weakref.ref(x), weakref.ref(step(x))]
        del x
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_a_step_does_not_keep_a_model_that_it_was_given():
    step = gradplan.jit(lambda t: t.descend(t.loss()).item())
    t = Training()
    step(t), step(t)
    references = [weakref.ref(each) for each in (t.model, t.optimizer, t.model[0].weight)]
    del t
    gc.collect()
    assert [each() for each in references] == [None] * 3
    assert step(Training()) == pytest.approx(Training().loss().item())
    assert counts(step) == (1, 3, 0)


# Python that no torch function stands for


class Tagged(torch.Tensor):
    pass


def sine(x):
    return x.sin()


def cosine(x):
    return x.cos()


def caught_index(t, i):
    try:
        return t.x[10 * i]
    except IndexError as error:
        return str(error)


def counted_operations(t, i):
    with FlopCounterMode(display=False) as counter:
        t.model(t.x)
    return counter.get_total_flops()


def hooked_together(t, i):
    seen, outputs = [], [t.model(t.x), t.model(2 * t.x)]
    torch.autograd.graph.register_multi_grad_hook(outputs, seen.extend)
    (outputs[0] * outputs[1]).sum().backward()
    return seen


def queued_callback(t, i):
    seen, loss = [], t.loss()
    engine = torch.autograd.Variable._execution_engine
    loss.register_hook(lambda _: engine.queue_callback(lambda: seen.append(t.model[0].bias.grad.clone())))
    t.descend(loss)
    return seen


def sparse_gradient(t, i):
    table = t.x.clone().requires_grad_()
    F.embedding(t.label, table, sparse=True).sum().backward()
    return table.grad.is_sparse, table.grad.to_dense()


ODD_PYTHON = {
    "NumPy's functions": lambda t, i: [np.exp(t.loss().detach()), t.model(t.x).detach() * np.arange(3)],
    "class names": lambda t, i: [type(t.loss()).__name__, type(t.loss().grad_fn).__name__],
    "subclass": lambda t, i: type((2 * t.x).as_subclass(Tagged) + 1) is Tagged if i > 1 else None,
    "cond under vmap": lambda t, i: torch.vmap(
        lambda row: [torch.cond(each.sum() > 0, sine, cosine, (row,)) for each in (row, t.x)]
    )(2 * t.x),
    "lazy layer": lambda t, i: list(nn.LazyLinear(2)(t.x).shape),
    "nested tensor": lambda t, i: torch.nested.nested_tensor([t.x[:2], t.x[:3]]).to_padded_tensor(0.0),
} | {
    each.__name__: each
    for each in (caught_index, counted_operations, hooked_together, queued_callback, sparse_gradient)
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:__array_wrap__")
@pytest.mark.parametrize("name", ODD_PYTHON)
def test_odd_python_gives_eagers_results(name):
    function, t, reference = ODD_PYTHON[name], Training(), Training()
    step = gradplan.jit(lambda i: (t.descend(t.loss()), function(t, i))[1])
    for i in range(4):
        reference.descend(reference.loss())
        for got, expected in zip(tree_leaves(step(i)), tree_leaves(function(reference, i)), strict=True):
            if isinstance(expected, torch.Tensor):
                assert_close(got, expected, rtol=1e-4, atol=1e-4)
            else:
                assert got == expected
    assert not is_in_torch_dispatch_mode()  # or torch.compile would skip every function
