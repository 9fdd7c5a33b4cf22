"""gradplan-run under mpirun, as docs/replicas.md describes it."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file
from torch import nn

from programs import gradplan, gradplan_run, program_path
from ranks import simulated_gpus

BATCH, ROWS, WIDTH = 4, 48, 67
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, 6)).astype(np.float32)
LABEL = RANDOM.integers(4, size=ROWS)
DATA = ("--input", "x=x.npy", "--input", "label=label.npy")
MODEL = {
    "format": 1,
    "sizes": {"rows": BATCH},
    "inputs": {"x": "f32[rows,6]", "label": "i32[rows]"},
    "graph": [
        {"op": "linear", "args": ["x"], "out_features": WIDTH},
        {"op": "tanh"},
        {"op": "linear", "out_features": 4},
        {"name": "logits", "op": "tanh"},
        {"name": "loss", "op": "cross_entropy", "args": ["logits", "label"]},
    ],
    "entries": {
        "train": {"minimize": "loss", "optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.9}},
        "eval": {"training": False, "outputs": ["loss", "logits"]},
    },
}
# The ranks share this machine's few cores, and talk through its memory.
LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
}


def torch_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 4), nn.Tanh())


def torch_loss(module, rows):
    return F.cross_entropy(module(torch.tensor(X[rows])), torch.tensor(LABEL[rows]))


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """The path of the plan for so many replicas, with those options."""
    if shutil.which("mpirun") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Open MPI is not installed")
    folder = tmp_path_factory.mktemp("plans")
    (folder / "model.json").write_text(json.dumps(MODEL, indent=1))

    def path_of(replicas, *options):
        path = folder / f"{replicas}{''.join(options)}.gplan"
        if not path.exists():
            gradplan("compile", folder / "model.json", "-o", path, "--replicas", replicas, *options)
        return path

    return path_of


@pytest.fixture(autouse=True)
def data_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("label.npy", LABEL)
    safetensors.torch.save_file(torch_model().state_dict(), "torch")


def start(*groups, gpus=0):
    """Each group is a number of ranks, and then their arguments."""
    command = ["mpirun"]
    for count, *arguments in groups:
        command += ["-np", count, program_path("gradplan-run"), *arguments, ":"]
    Path("faults").touch()
    environment = os.environ | LOCAL_MPI | (simulated_gpus(gpus, Path("faults").resolve()) if gpus else {})
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(list(map(str, command[:-1])), env=environment, text=True, **pipes)


def finish(process, succeeds):
    try:
        out, errors = process.communicate(timeout=300)
    finally:
        process.terminate()
    assert Path("faults").read_text() == ""
    assert (process.returncode == 0) == succeeds, errors
    return subprocess.CompletedProcess(process.args, process.returncode, out, errors)


def mpirun(*group, succeeds=True, gpus=0):
    """Gives the output, or the errors of a run that must fail."""
    process = finish(start(group, gpus=gpus), succeeds)
    return process.stdout if succeeds else process.stderr


def steps_in(path):
    with safe_open(path, "np") as file:
        return int(file.metadata()["step"])


def assert_trained_on(path, batches, printed):
    """The state and the last loss are those of one process that takes these rows."""
    module = torch_model()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    for rows in batches:
        optimizer.zero_grad()
        loss = torch_loss(module, rows)
        loss.backward()
        optimizer.step()
    assert float(re.fullmatch(r"loss: (\S+)\n", printed)[1]) == pytest.approx(loss.item(), rel=1e-4)
    state = load_file(path)
    for name, expected in module.state_dict().items():
        assert_allclose(state[name], expected, rtol=1e-4, atol=1e-6)


def in_file_order(replicas, steps):
    rows = BATCH * replicas
    return [(step * rows + np.arange(rows)) % ROWS for step in range(steps)]


CUDA = ("--target", "cuda")


@pytest.mark.parametrize(
    ("replicas", "options"),
    [
        (2, ()),
        (3, ()),
        (4, ()),
        (3, ("--shard-optimizer",)),
        (3, ("--shard-parameters",)),
        pytest.param(4, CUDA, marks=pytest.mark.cuda),
        pytest.param(3, (*CUDA, "--shard-optimizer", "--streams", "1"), marks=pytest.mark.cuda),
    ],
)
def test_ranks_train_as_one_process_would_on_all_their_batches(plan, replicas, options):
    run = (plan(replicas, *options), *DATA, "--steps", 7, "--state", "torch", "--save-state", "state")
    printed = mpirun(replicas, *run, gpus=replicas if "cuda" in options else 0)
    assert_trained_on("state", in_file_order(replicas, 7), printed)


def test_shuffled_epochs_deal_out_the_order_of_one_process(plan):
    run = (*DATA, "--epochs", 2, "--seed", 5)
    mpirun(3, plan(3), *run, "--save-state", "three")
    gradplan_run(plan(1, "--size", f"rows={3 * BATCH}"), *run, "--save-state", "one")
    for name, expected in load_file("one").items():
        assert_allclose(load_file("three")[name], expected, rtol=1e-4, atol=1e-6)


def test_sharded_state_resumes_on_other_ranks_and_unsharded(plan):
    mpirun(3, plan(3, "--shard-optimizer"), *DATA, "--steps", 2, "--state", "torch", "--save-state", "state")
    resume = (*DATA, "--state", "state", "--save-state", "state")
    mpirun(2, plan(2, "--shard-optimizer"), *resume, "--steps", 2)
    printed = gradplan_run(plan(1), *resume, "--steps", 1).stdout
    batches = in_file_order(3, 2) + in_file_order(2, 2) + in_file_order(1, 1)
    assert_trained_on("state", batches, printed)


def test_sharded_parameters_start_from_the_same_draws_and_evaluate_alike(plan):
    for name, options in (("whole", ()), ("parts", ("--shard-parameters",))):
        mpirun(3, plan(3, *options), *DATA, "--steps", 2, "--seed", 5, "--save-state", name)
        mpirun(3, plan(3, *options), "--entry", "eval", *DATA, "--state", name, "--output", f"{name}.out")
    for suffix in ("", ".out"):
        for key, expected in load_file("whole" + suffix).items():
            assert_allclose(load_file("parts" + suffix)[key], expected, rtol=1e-4, atol=1e-6)


def test_evaluation_is_the_same_alone_and_on_all_ranks(plan):
    for name, values in (("x", X), ("label", LABEL)):
        np.save(f"{name}.npy", values[:40])  # the last step has work for one rank of three
    run = (plan(3), *DATA, "--entry", "eval", "--state", "torch")
    assert gradplan_run(*run, "--output", "alone").stdout == mpirun(3, *run, "--output", "together")
    assert_array_equal(load_file("together")["logits"], load_file("alone")["logits"])
    assert load_file("together")["loss"] == pytest.approx(
        torch_loss(torch_model(), slice(40)).item(), rel=1e-5
    )


@pytest.mark.parametrize(("replicas", "options"), [(3, ()), pytest.param(4, CUDA, marks=pytest.mark.cuda)])
def test_every_rank_reports_a_bad_label_and_none_updates(plan, replicas, options):
    row = 2 * replicas * BATCH + 2 * BATCH + 1  # in the third step, on rank 2
    np.save("label.npy", np.where(np.arange(ROWS) == row, 9, LABEL))
    run = (plan(replicas, *options), *DATA, "--state", "torch")
    gpus = replicas if options else 0
    errors = mpirun(replicas, *run, "--steps", 5, "--save-state", "failed", succeeds=False, gpus=gpus)
    assert len(re.findall(rf"9 at index \[1\] on rank 2 is outside .*\b{row}\b", errors)) == replicas, errors

    mpirun(replicas, *run, "--steps", 2, "--save-state", "two", gpus=gpus)
    assert Path("failed").read_bytes() == Path("two").read_bytes()


def test_nan_on_one_rank_stops_all_and_keeps_the_last_saved_state(plan):
    np.save(
        "x.npy", np.where(np.arange(ROWS)[:, None] == 5 * BATCH, np.nan, X)
    )  # in the third step, on rank 1
    run = (plan(2, "--shard-optimizer"), *DATA, "--state", "torch")
    errors = mpirun(2, *run, "--steps", 5, "--save-every", 1, "--save-state", "failed", succeeds=False)
    assert errors.count("the loss is nan at step 3") == 2, errors
    mpirun(2, *run, "--steps", 2, "--save-state", "two")
    assert Path("failed").read_bytes() == Path("two").read_bytes()


def ranks_of(launcher):
    tasks = Path(f"/proc/{launcher.pid}/task")
    return sorted(int(word) for path in tasks.glob("*/children") for word in path.read_text().split())


def start_training(plan, *options):
    """Returns once a state is saved."""
    run = (plan(3), *DATA, "--steps", 10**9, "--state", "torch", "--save-state", "state", "--save-every", 4)
    launcher = start((3, *run, *options))
    while not Path("state").exists():
        assert launcher.poll() is None, launcher.stderr.read()
        time.sleep(0.01)
    return launcher


def test_killed_rank_stops_the_others_and_the_state_resumes_on_fewer(plan):
    launcher = start_training(plan)
    ranks = ranks_of(launcher)
    os.kill(ranks[1], signal.SIGKILL)
    assert re.search(r"rank 1 .* signal 9", finish(launcher, succeeds=False).stderr)
    assert not any(Path(f"/proc/{rank}/fd/0").exists() for rank in ranks)

    saved = steps_in("state")
    shutil.copy("state", "before")
    mpirun(2, plan(2), *DATA, "--steps", 3, "--state", "state", "--save-state", "state")
    gradplan_run(
        plan(1, "--size", f"rows={2 * BATCH}"), *DATA, "--steps", 3, "--state=before", "--save-state=one"
    )
    assert steps_in("state") == saved + 3
    for name, expected in load_file("one").items():
        assert_allclose(load_file("state")[name], expected, rtol=1e-4, atol=1e-6)


def test_ranks_give_up_on_one_that_does_not_answer(plan):
    launcher = start_training(plan, "--timeout", 3)
    os.kill(ranks_of(launcher)[2], signal.SIGSTOP)
    assert re.search(r"gradplan-run: .*rank [01] .* 3 s", finish(launcher, succeeds=False).stderr)
    assert steps_in("state") % 4 == 0


def test_signal_to_one_rank_stops_all_after_the_same_step(plan):
    launcher = start_training(plan)
    os.kill(ranks_of(launcher)[2], signal.SIGTERM)
    errors = finish(launcher, succeeds=True).stderr
    assert f"interrupted after step {steps_in('state')}\n" in errors


def test_wrong_number_of_ranks_is_refused(plan):
    run = (plan(3), *DATA, "--steps", 1)
    assert "start it with mpirun -np 3" in gradplan_run(*run, status=1).stderr
    assert (
        mpirun(2, *run, succeeds=False).count("the plan is for 3 replicas, but mpirun started 2 ranks") == 2
    )


@pytest.mark.parametrize(
    ("options", "steps", "message"),
    [
        (("--shard-optimizer",), 2, "rank 1 has another plan than rank 0"),
        ((), 3, "rank 1 was given another run"),
    ],
)
def test_ranks_that_differ_are_refused(plan, options, steps, message):
    launcher = start((1, plan(2), *DATA, "--steps", 2), (1, plan(2, *options), *DATA, "--steps", steps))
    assert finish(launcher, succeeds=False).stderr.count(message) == 2
