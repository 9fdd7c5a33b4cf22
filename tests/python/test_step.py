"""gradplan.compile and gradplan.compile_function: calls, retained plans, options and the cache."""

import copy
import os
import signal
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gradplan
from gradplan import _cache, _native
from small_models import Classifier, batch, compiled_with_twin, eager_step


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The traces that reach the compiler, from an empty cache on."""
    monkeypatch.setenv("GRADPLAN_CACHE_DIR", str(tmp_path / "cache"))
    traces, compile_trace = [], _native.Plan.compile
    monkeypatch.setattr(_native.Plan, "compile", lambda *args: traces.append(args[0]) or compile_trace(*args))
    return traces


def test_compiling_changes_nothing():
    module = Classifier()
    optimizer = torch.optim.Adam(module.parameters())
    inputs, before, random_state = batch(), copy.deepcopy(module.state_dict()), torch.get_rng_state()
    assert gradplan.compile(module, inputs, optimizer=optimizer).report["peak_bytes"] > 0
    assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state
    assert all(parameter.grad is None for parameter in module.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_call_updates_pytorchs_own_tensors_and_returns_fresh_ones():
    step, module, twin_step, twin = compiled_with_twin()
    addresses = [tensor.data_ptr() for tensor in module.state_dict().values()]
    losses = [step(*batch(seed=seed)) for seed in range(3)]
    assert_close(losses, [twin_step(*batch(seed=seed)) for seed in range(3)])
    assert_close(module.state_dict(), twin.state_dict())
    assert addresses == [tensor.data_ptr() for tensor in module.state_dict().values()]
    assert not losses[0].requires_grad


def test_without_an_optimizer_gradients_accumulate():
    module = Classifier()
    twin = copy.deepcopy(module)
    step = gradplan.compile(module, batch())
    for seed in range(2):
        step(*batch(seed=seed))
        twin(*batch(seed=seed)).backward()
    assert_close([p.grad for p in module.parameters()], [p.grad for p in twin.parameters()])


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(3.0))

    def forward(self, data, *, gain):
        y = self.weight * data["x"] + data["more"][0]
        return {"total": gain * y.sum(), "y": y}


@pytest.mark.parametrize("as_keywords", [False, True])
def test_calls_take_keywords_containers_and_floats(as_keywords):
    module, data = Nested(), {"x": torch.ones(3), "more": [torch.ones(3)]}
    if as_keywords:
        step = gradplan.compile(module, {"data": data, "gain": 1.0}, max_plans=1)
        result = step(data=data, gain=2.5)
    else:
        step = gradplan.compile(module, data, example_kwargs={"gain": 1.0}, max_plans=1)
        result = step(data, gain=2.5)
    assert_close(result, module(data, gain=2.5))
    assert_close(module.weight.grad, torch.full([3], 2.5))


@pytest.mark.parametrize(
    "loss",
    [
        F.cross_entropy,
        nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0])),
        lambda *args: F.cross_entropy(*args),
    ],
    ids=["function", "criterion", "unnamed"],
)
def test_loss_takes_the_outputs_and_the_last_inputs(loss):
    module, (x, label) = nn.Linear(4, 3), batch()
    step = gradplan.compile(module, (x, label), loss=loss)
    assert_close(step(x, label), loss(module(x), label))
    assert [slot["name"] for slot in step.report["entries"]["train"]["inputs"]] == ["input", "target"]
    assert {"weight", "bias"} <= {slot["name"] for slot in step.report["state"]}


def test_a_named_tuple_is_one_argument_unless_it_fits_the_signature():
    pair = namedtuple("Pair", "a b")(torch.ones(2), torch.arange(2.0))
    assert_close(gradplan.compile_function(lambda a, b: a - b, pair)(*pair), pair.a - pair.b)
    assert_close(gradplan.compile_function(lambda both: both.a - both.b, pair)(pair), pair.a - pair.b)


def test_loss_takes_its_own_keywords():
    module, (x, label) = nn.Linear(4, 3), batch()
    step = gradplan.compile(module, {"input": x, "target": label}, loss=F.cross_entropy)
    assert_close(step(x, target=label), F.cross_entropy(module(x), label))


def test_a_module_without_a_loss_is_told_the_way_out():
    with pytest.raises(gradplan.CaptureError, match=r"test_step.py:\d+: .*shape \(6, 3\).*loss=criterion"):
        gradplan.compile(nn.Linear(4, 3), batch()[0])


def test_inputs_may_have_any_strides():
    step, _, twin_step, _ = compiled_with_twin()
    x, label = batch()
    for view in (x.t().contiguous().t(), x.repeat(1, 2)[:, ::2], torch.complex(x, x).conj().imag):
        assert_close(step(view, label[:1].expand(6)), twin_step(view, label[:1].expand(6)))


@pytest.mark.parametrize("layout", ["channels_last", "gaps"])
def test_parameters_may_have_any_strides(layout):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 2))
    twin, x, y = copy.deepcopy(module), torch.randn(2, 3, 5, 5), torch.randn(2, 2, 2, 2)
    optimizer, twin_optimizer = (torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (module, twin))
    step = gradplan.compile(module, (x, y), optimizer=optimizer, loss=F.mse_loss)
    twin_step = eager_step(lambda x, y: F.mse_loss(twin(x), y), twin_optimizer)
    for turn in range(4):
        if turn == 1 and layout == "channels_last":
            module.to(memory_format=torch.channels_last)
        elif turn == 1:
            module[0].weight.data = module[0].weight.data.repeat_interleave(2, 3)[..., ::2]
        assert_close(step(x, y), twin_step(x, y))
    assert not module[0].weight.is_contiguous()
    assert_close(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize("eager_steps", [0, 1])
def test_channels_last_state_compiles_once(eager_steps, compilations):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 2))
    twin, x, y = copy.deepcopy(module), torch.randn(2, 3, 5, 5), torch.randn(2, 2, 2, 2)
    module.to(memory_format=torch.channels_last)
    optimizer, twin_optimizer = (torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (module, twin))
    twin_step = eager_step(lambda x, y: F.mse_loss(twin(x), y), twin_optimizer)
    for _ in range(eager_steps):  # which leave the momentum channels_last too
        eager_step(lambda x, y: F.mse_loss(module(x), y), optimizer)(x, y)
        twin_step(x, y)
    step = gradplan.compile(module, (x, y), optimizer=optimizer, loss=F.mse_loss)
    for _ in range(2):
        assert_close(step(x, y), twin_step(x, y))
    assert len(compilations) == 1
    assert_close(module.state_dict(), twin.state_dict())


def test_the_report_is_for_row_major_state():
    reports = []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        module = nn.Conv2d(16, 16, 3).to(memory_format=memory_format)
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        step = gradplan.compile(module, torch.ones(2, 16, 5, 5), optimizer=optimizer, loss=torch.sum)
        reports.append(step.report)
    assert reports[0] == reports[1]


def test_the_report_follows_changes_since_the_last():
    module = nn.Sequential(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    step = gradplan.compile(module, torch.ones(4), optimizer=optimizer, loss=torch.sum)
    step.report.clear()
    optimizer.param_groups[0]["lr"] = 0.5
    assert step.report["hyperparameters"]["lr"] == 0.5
    module.append(nn.Linear(4, 2))
    assert "1.weight" in [slot["name"] for slot in step.report["state"]]


def test_written_state_that_shares_memory_is_refused():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    step = gradplan.compile(module, torch.ones(4), optimizer=optimizer, loss=lambda y: y.sum())
    module[1].weight.data = module[0].weight.data
    with pytest.raises(gradplan.Error, match="share"):
        step(torch.ones(4))


def test_a_bad_label_is_named_and_changes_nothing():
    step, module, twin_step, twin = compiled_with_twin()
    x, label = batch()
    with pytest.raises(gradplan.DataError, match=r"small_models.py:\d+: .* 7 at index \[4\].* 0 to 2"):
        step(x, label.index_fill(0, torch.tensor(4), 7))
    assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert_close([step(x, label), step(x, label)], [twin_step(x, label), twin_step(x, label)])


def test_going_back_never_recompiles():
    step, module, twin_step, twin = compiled_with_twin(max_plans=3)
    for rows, training in [(6, True), (5, True), (6, False)] * 2:
        module.train(training)
        twin.train(training)
        assert_close(step(*batch(rows)), twin_step(*batch(rows)))


@pytest.mark.parametrize("change", ["replaced", "frozen", "moved", "widened"])
def test_a_changed_parameter_never_meets_a_stale_plan(change):
    step, module, twin_step, twin = compiled_with_twin()
    x, label = batch()
    for each in (module, twin):
        if change == "replaced":
            each.head.weight = nn.Parameter(torch.ones(3, 5).tril())
        elif change == "frozen":
            each.head.weight.requires_grad_(False)
        elif change == "widened":
            each.double()
            x = x.double()
    for _ in range(3):
        if change == "moved":
            module.head.weight.data = module.head.weight.data.clone()
        assert_close(step(x, label), twin_step(x, label))
    assert_close(module.state_dict(), twin.state_dict())


def test_too_many_plans_name_the_value_that_keeps_changing():
    step = gradplan.compile_function(lambda x: x + 1, torch.ones(2), max_plans=2)
    step(torch.ones(3))
    with pytest.raises(gradplan.CaptureError, match=r"test_step.py:\d+: the step has 2 plans.*shape of x"):
        step(torch.ones(4))
    assert_close(step(torch.zeros(2)), torch.ones(2))


def test_an_int_that_keeps_changing_becomes_an_input():
    step = gradplan.compile_function(lambda x, shift: x + shift, (torch.ones(2), 0), max_plans=1)
    for shift in range(4):
        assert_close(step(torch.ones(2), shift), torch.ones(2) + shift)


def test_random_numbers_follow_pytorchs_seed():
    step = gradplan.compile_function(lambda x: F.dropout(x) + torch.randn(100), torch.ones(100))
    torch.manual_seed(1)
    first, second = step(torch.ones(100)), step(torch.ones(100))
    torch.manual_seed(1)
    assert torch.equal(step(torch.ones(100)), first)
    assert not torch.equal(first, second)


def test_replace_names_an_equivalent():
    step = gradplan.compile_function(
        lambda x: raw_double(x) + 1, torch.ones(2), replace={raw_double: lambda x: 2 * x}
    )
    assert_close(step(torch.ones(2)), torch.full([2], 3.0))


def raw_double(x):
    return torch.from_numpy(2 * x.numpy())


def test_steps_share_an_arena_if_they_share_tensors(monkeypatch):
    sizes, allocate = [], _native.Block.__init__
    monkeypatch.setattr(
        _native.Block, "__init__", lambda block, size: sizes.append(size) or allocate(block, size)
    )
    step, module, _, _ = compiled_with_twin()
    evaluate = gradplan.compile_function(lambda x: module.head(x).relu().sum(), torch.ones(2, 5))
    other = compiled_with_twin()[0]
    assert not sizes
    step(*batch())
    evaluate(torch.ones(2, 5))
    assert sizes == [step.report["arena_bytes"]]
    other(*batch())
    assert len(sizes) == 2


def test_calls_from_several_threads_take_turns():
    counter = torch.zeros(300_000)
    steps = [
        gradplan.compile_function(lambda x: counter.add_(x.sum()).max(), torch.ones(1)) for _ in range(2)
    ]

    def work(index):
        return [steps[index % 2](torch.ones(1 + index // 2) / (1 + index // 2)).item() for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        seen = [value for values in pool.map(work, range(4)) for value in values]
    assert sorted(seen) == list(range(1, 201))
    assert counter.min() == 200


def test_calls_that_overlap_leave_torch_compile_working():
    graphs, turns = [], [threading.Barrier(2) for _ in range(2)]
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)

    def first(x):
        turns[0].wait()
        turns[1].wait()
        return x + 1

    def second(x):
        turns[1].wait()
        earlier.result()
        return x + 2

    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(gradplan.jit(first), torch.ones(1))
        turns[0].wait()
        gradplan.jit(second)(torch.ones(1))
    compiled(torch.ones(1))
    assert graphs


def test_a_call_releases_the_gil():
    """Another thread sees the state half written."""
    state = torch.zeros(4_000_000)
    step, seen = gradplan.compile_function(lambda: state.add_(1)[0]), threading.Event()
    values = state.numpy()

    def watch():
        while not seen.is_set():
            if values[-1] < values[0] > values[-1]:
                seen.set()

    threading.Thread(target=watch).start()
    try:
        assert any(step() and seen.is_set() for _ in range(10_000))
    finally:
        seen.set()


def test_an_interrupted_call_is_whole(monkeypatch, request):
    # A shell starts its background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    step, module, twin_step, twin = compiled_with_twin()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        run = _native.Runner.run
        patch.setattr(_native.Runner, "run", lambda *args: run(*args) or signal.raise_signal(signal.SIGINT))
        step(*batch())
    twin_step(*batch())
    assert_close(step(*batch()), twin_step(*batch()))
    assert_close(module.state_dict(), twin.state_dict())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_can_call_and_drop_a_step(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    step, _, twin_step, _ = compiled_with_twin(max_threads=2)
    inputs = batch()
    assert_close(step(*inputs), twin_step(*inputs))
    expected = twin_step(*inputs).item()
    if (child := os.fork()) == 0:
        is_right = False
        try:
            signal.alarm(60)
            is_right = step(*inputs).item() == pytest.approx(expected, rel=1e-5)
            del step
        finally:
            os._exit(0 if is_right else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert step(*inputs).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_training_goes_on_beside_data_loader_workers_that_call_steps_too(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    step, module, twin_step, twin = compiled_with_twin(max_threads=2)
    augment = gradplan.compile_function(lambda x: x.flip(0) * 2, batch()[0], max_threads=2)
    augment(batch()[0])
    batches = [batch(seed=seed) for seed in range(6)]
    loader = torch.utils.data.DataLoader(
        batches,
        batch_size=None,
        collate_fn=lambda each: (augment(each[0]), each[1]),
        num_workers=2,
        multiprocessing_context="fork",
    )
    for _ in range(3):  # each epoch forks anew
        for loaded, (x, label) in zip(loader, batches, strict=True):
            assert_close(step(*loaded), twin_step(x.flip(0) * 2, label), rtol=1e-4, atol=1e-5)
    assert_close(module.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


def test_budget_error_gives_the_smallest_budget():
    module = Classifier()
    with pytest.raises(gradplan.BudgetError, match=r"test_step.py:\d+: ") as refusal:
        gradplan.compile(module, batch(), memory_budget="1 B")
    minimum = refusal.value.minimum_bytes
    assert gradplan.compile(module, batch(), memory_budget=minimum).report["peak_bytes"] <= minimum
    with pytest.raises(gradplan.BudgetError):
        gradplan.compile(module, batch(), memory_budget=0.95 * minimum)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"memory_budget": "lots"}, ValueError, "not a size"),
        ({"memory_budget": -1}, ValueError, "memory_budget"),
        ({"memory_buget": 1}, TypeError, "did you mean 'memory_budget'"),
        ({"target": "tpu"}, ValueError, "'cpu' or 'cuda'"),
        ({"arch": "z80"}, gradplan.Error, "z80"),
        ({"max_threads": 0}, ValueError, "max_threads"),
        ({"streams": 1.5}, TypeError, "whole number"),
        ({"precision": "fp8"}, ValueError, "'tf32' or 'bf16'"),
        ({"replicas": 0}, ValueError, "replicas must be from 1"),
        ({"shard_optimizer": 1}, TypeError, "True or False"),
        ({"replace": [abs]}, TypeError, "must be a dict"),
        ({"optimizer": torch.optim.SGD}, TypeError, "Optimizer objects"),
        ({"loss": nn.MSELoss}, TypeError, r"nn.MSELoss\(\)"),
    ],
)
def test_bad_options_are_refused(keywords, error, message):
    with pytest.raises(error, match=message):
        gradplan.compile(Classifier(), batch(), **keywords)


def test_a_step_for_cuda_compiles_without_a_gpu():
    step = gradplan.compile(Classifier(), batch(), target="cuda", streams=4)
    assert (step.report["target"], step.report["arch"]) == ("cuda", "sm_80")


def test_a_module_on_the_meta_device_compiles_but_does_not_run(tmp_path):
    inputs = [tensor.to("meta") for tensor in batch()]
    step = gradplan.compile(Classifier().to("meta"), inputs)
    assert step.report["peak_bytes"] > 0
    with pytest.raises(gradplan.Error, match="on meta"):
        step(*inputs)
    with pytest.raises(gradplan.Error, match="no values"):
        step.save(tmp_path / "meta.gplan")


def scaled(gain=2, rows=3, **options):
    x = torch.ones(rows)
    assert_close(gradplan.compile_function(lambda x: gain * x, x, **options)(x), gain * x)


def test_the_cache_serves_only_the_same_program_options_and_compiler(compilations, monkeypatch):
    changes = [{}, {"gain": 3}, {"rows": 4}, {"max_threads": 7}, {"memory_budget": "1GB"}]
    for change in changes * 2:
        scaled(**change)
    assert len(compilations) == len(changes)
    monkeypatch.setattr(_cache, "describe_host", lambda: _native.Host("another build", 1))
    scaled()
    assert len(compilations) == len(changes) + 1


def plan_files(tmp_path):
    return [path for path in (tmp_path / "cache").iterdir() if path.name != "kernels"]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:100], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]]
)
def test_a_damaged_cache_entry_is_rebuilt(damage, compilations, tmp_path):
    scaled()
    (entry,) = plan_files(tmp_path)
    good = entry.read_bytes()
    entry.write_bytes(damage(good))
    scaled()
    assert len(compilations) == 2
    assert entry.read_bytes() == good


def test_concurrent_writers_leave_one_whole_entry(compilations, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: scaled(), range(4)))
    count = len(compilations)
    scaled()
    assert len(compilations) == count
    assert len(plan_files(tmp_path)) == 1


def test_the_cache_drops_only_its_own_oldest_entries(compilations, tmp_path, monkeypatch):
    scaled()
    (old,) = plan_files(tmp_path)
    os.utime(old, (0, 0))
    (tmp_path / "cache" / "mine.gplan").write_bytes(bytes(100_000))
    monkeypatch.setattr(_cache, "SIZE_LIMIT", old.stat().st_size * 3 // 2)
    scaled(gain=3)
    assert sorted(path.stem == "mine" for path in plan_files(tmp_path)) == [False, True]
    assert not old.exists()


def test_a_cache_that_cannot_be_written_is_a_warning(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.warns(UserWarning, match="GRADPLAN_CACHE_DIR"):
        scaled()
