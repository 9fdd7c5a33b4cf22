"""State and activations in pinned host memory, on the simulated GPU. tools/replica-check runs more."""

import copy
from functools import partial

import pytest
import torch
from benchmarks.workloads import NAMES, load

import gradplan
from eager_reference import assert_matches, in_float64, run_step
from following import assert_close
from gradplan._options import Options
from large_models import (
    WORDS,
    Tied,
    all_batches,
    assert_same_state,
    batch,
    clipping_step,
    count_moved,
    least_budget,
    with_twin,
)
from ranks import IS_THOROUGH, on_ranks
from simulated_gpu import simulator  # noqa: F401
from small_models import eager_step

pytestmark = pytest.mark.cuda
FREE_COPIES = {"host_slowdown": 0, "parked_bytes": 1e12, "min_saved_bytes": 0, "recompute_share": 3}


@pytest.fixture
def forced(simulator, monkeypatch):  # noqa: F811
    """All state that can is on the host, and copies seem to take no time."""
    settings_for = Options.settings_for

    def with_all_moved(options, trace):
        return settings_for(options, trace) | {
            "costs": FREE_COPIES,
            "host_state": [x.name for x in trace.state],
        }

    monkeypatch.setattr(Options, "settings_for", with_all_moved)


@pytest.mark.parametrize("name", NAMES if IS_THOROUGH else ["mlp"])
def test_workload_follows_eager_with_all_on_the_host(name, forced):
    workload = load(name, "tiny")
    module, inputs = in_float64(workload.module, workload.inputs)
    module, optimizer, twin, twin_optimizer = with_twin(
        module, partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
    )
    step = gradplan.compile(module, inputs, optimizer=optimizer, target="cuda")
    report, before = step.report, copy.deepcopy(twin.state_dict())
    state = sum(8 * torch.Size(each["shape"]).numel() for each in report["state"] if "on_host" in each)
    assert state >= sum(x.nbytes for x in twin.parameters() if x.numel() >= 256)
    assert report["host_bytes"] > state, "no activation has moved"
    for _ in range(3):
        assert_matches({"loss": step(*inputs)}, {"loss": eager_step(twin, twin_optimizer)(*inputs)})
    assert_matches(
        *({key: each.state_dict()[key] - before[key] for key in before} for each in (module, twin))
    )


def test_a_budget_moves_state_as_far_as_it_needs_and_the_host_allows(simulator, tmp_path):  # noqa: F811
    module, optimizer, twin, twin_optimizer = state = with_twin(Tied(64, 6))
    compile_with = partial(gradplan.compile, module, batch(), optimizer=optimizer, target="cuda")
    least, resident = least_budget(compile_with), least_budget(compile_with, host_budget=0)
    assert least < resident / 2
    assert least < least_budget(compile_with, host_budget="100KiB") < resident
    assert compile_with(memory_budget=2 * resident).report["host_bytes"] == 0
    partly = compile_with(memory_budget=resident * 9 // 10).report
    assert 0 < count_moved(partly, "on_host", "optimizer") < 14
    assert count_moved(partly, "on_host", "parameter") == 0

    step = compile_with(memory_budget=least)
    assert count_moved(step.report, "on_host", "parameter") == 7
    assert step.report["entries"]["train"]["estimated_shares"]["copying"] > 0
    saved = run_step(step, batch(), tmp_path, simulate=True)
    for number in range(3):
        assert_close(step(*batch(0, number)), eager_step(twin, twin_optimizer)(*batch(0, number)))
        assert_close(module.state_dict(), twin.state_dict())
        if number == 0:
            assert_close(saved["layers.0.weight"], twin.layers[0].weight)
    with pytest.raises(gradplan.DataError):
        step(batch()[0], torch.full([5], WORDS))
    assert_same_state(*state)


def shard_onto_the_host(rank):
    module, optimizer, twin, twin_optimizer = state = with_twin(Tied(32, 6))
    options = {"replicas": 2, "target": "cuda"}
    least = least_budget(
        partial(
            gradplan.compile_function,
            clipping_step(module, optimizer),
            batch(),
            modules=module,
            optimizers=optimizer,
            **options,
        )
    )
    step = gradplan.jit(clipping_step(module, optimizer, float), memory_budget=least * 5 // 4, **options)
    for number in range(3):
        assert_close(step(*batch(rank, number)), clipping_step(twin, twin_optimizer)(*all_batches(number)))
    assert gradplan._execution.shards.held_by(optimizer.state[module.table.weight]["exp_avg"]).is_on_host
    assert_same_state(*state)


def test_shards_move_to_the_host_too():
    on_ranks(2, shard_onto_the_host, simulate=True)
