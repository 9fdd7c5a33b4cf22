"""gradplan-run, rule by rule, as docs/running.md describes it."""

import fcntl
import gzip
import json
import os
import pty
import re
import resource
import signal
import struct
import subprocess
import termios
import time
import zipfile
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from programs import gradplan, gradplan_run, program_path

ROWS = 19  # Two batches of 8, and one of 3.
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, 6)).astype(np.float32)
LABEL = RANDOM.integers(4, size=ROWS)
DATA = ("--input", "x=x.npy", "--input", "label=label.npy")
ONE_HOT = ("--input", "one_hot=one_hot.npy")
FOREVER = ("--epochs", 10**9)


def classifier(dropout):
    return {
        "format": 1,
        "sizes": {"rows": 8},
        "inputs": {"x": "f32[rows,6]", "label": "i32[rows]", "gain": "f32"},
        "graph": [
            {"op": "linear", "args": ["x"], "out_features": 5},
            {"op": "batch_norm"},
            {"op": "dropout", "p": dropout},
            {"op": "linear", "out_features": 4},
            {"name": "logits", "op": "tanh"},
            {"name": "loss", "op": "cross_entropy", "args": ["logits", "label"]},
            {"name": "scaled", "op": "mul", "args": ["logits", "gain"]},
        ],
        "entries": {
            "train": {"minimize": "loss", "optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.9}},
            "eval": {"training": False, "outputs": ["loss", "logits"]},
            "predict": {"training": False, "outputs": ["scaled"]},
        },
    }


def torch_classifier():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Identity(), nn.Linear(5, 4), nn.Tanh())


def torch_loss(module, rows):
    return torch.nn.functional.cross_entropy(module(torch.tensor(X[rows])), torch.tensor(LABEL[rows]))


# Fed the identity matrix, it outputs the rows of its batch, and counts in `visits` how often each has come.
RECORDER = {
    "format": 1,
    "sizes": {"rows": 8},
    "inputs": {"one_hot": f"f32[rows,{ROWS}]"},
    "parameters": {"weight": f"f32[{ROWS}]"},
    "buffers": {"visits": f"f32[{ROWS}]"},
    "graph": [
        {"name": "batch", "op": "argmax", "args": ["one_hot"], "dim": 1},
        {"name": "present", "op": "sum", "args": ["one_hot"], "dim": 0},
        {"name": "counted", "op": "add", "args": ["present", "visits"]},
        {"op": "mul", "args": ["present", "weight"]},
        {"name": "loss", "op": "sum"},
    ],
    "entries": {
        name: {
            "minimize": "loss",
            "optimizer": {"type": "sgd"},
            "updates": {"visits": "counted"},
            "outputs": ["batch"],
        }
        for name in ("train", "other")
    },
}

SUMMARIES = {
    "format": 1,
    "inputs": {"x": "f32[8,6]"},
    "graph": [
        {"name": "pairs", "op": "reshape", "args": ["x"], "shape": [-1, 2]},
        {"name": "peaks", "op": "amax", "args": ["x"], "dim": 0},
        {"name": "peak", "op": "amax"},
        {"op": "gt", "args": ["x", 0]},
        {"name": "count", "op": "sum"},
    ],
    "entries": {"eval": {"outputs": ["pairs", "peaks", "peak", "count"]}},
}

PLANS = {
    "summaries": (SUMMARIES,),
    "plain": (classifier(0.0), "--size", "rows=8,3", "--max-threads", 2),
    "dropout": (classifier(0.5), "--size", "rows=8,3", "--max-threads", 2),
    "no_short_batch": (classifier(0.0),),
    "cuda": (classifier(0.0), "--size", "rows=8,3", "--target", "cuda"),
    "recorder": (RECORDER, "--size", "rows=8,3"),
    "skipping_recorder": (RECORDER,),
}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """The path of one of PLANS, which is compiled when first asked for."""
    folder = tmp_path_factory.mktemp("plans")

    def path_of(name):
        path = folder / f"{name}.gplan"
        if not path.exists():
            description, *options = PLANS[name]
            model = path.with_suffix(".json")
            model.write_text(json.dumps(description, indent=1))
            gradplan("compile", model, "-o", path, *options)
        return path

    return path_of


@pytest.fixture(autouse=True)
def data_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("label.npy", LABEL)
    np.save("one_hot.npy", np.eye(ROWS, dtype=np.float32))
    safetensors.torch.save_file(torch_classifier().state_dict(), "torch")


def keep_rows(count):
    np.save("x.npy", X[:count])
    np.save("label.npy", LABEL[:count])


def metadata(path):
    with safe_open(path, "np") as file:
        return file.metadata()


def scalars(process):
    return {name: float(value) for name, value in (line.split(": ") for line in process.stdout.splitlines())}


def refusal(*arguments, **options):
    """The one message of a run that must fail with status 1."""
    process = gradplan_run(*arguments, status=1, **options)
    assert process.stdout == ""
    (message,) = process.stderr.splitlines()
    return message


def last_batch(plan_path, *arguments):
    gradplan_run(plan_path, *ONE_HOT, "--output", "out", *arguments)
    return load_file("out")["batch"].tolist()


def start(*arguments, **options):
    return subprocess.Popen([program_path("gradplan-run"), *map(str, arguments)], **options)


# Training


@pytest.mark.parametrize("name", ["plain", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_steps_go_in_file_order_and_match_pytorch(plan, name):
    options = ("--steps", 4, "--state", "torch", "--save-state", "state", "--set", "lr=0.05")
    process = gradplan_run(plan(name), *DATA, *options, simulate=name == "cuda")

    module = torch_classifier()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9)
    for first in (0, 8, 16, 0):
        optimizer.zero_grad()
        loss = torch_loss(module, slice(first, first + 8))
        loss.backward()
        optimizer.step()
    assert scalars(process) == {"loss": pytest.approx(loss.item(), rel=1e-4)}
    state = load_file("state")
    for key, expected in module.state_dict().items():
        assert_allclose(state[key], expected.numpy(), atol=1e-5, err_msg=key, strict=True)


@pytest.mark.parametrize(("rows", "options", "steps"), [(8, (), 1), (3, (), 1), (8, ("--steps", 5), 5)])
def test_one_batch_runs_one_step_unless_told_otherwise(plan, rows, options, steps):
    keep_rows(rows)
    gradplan_run(plan("plain"), *DATA, *options, "--save-state", "state")
    assert load_file("state")["1.num_batches_tracked"] == steps


def test_training_on_a_data_set_needs_a_length(plan):
    message = refusal(plan("plain"), *DATA)
    assert "--steps" in message and "--epochs" in message


def test_each_epoch_visits_every_example_once_in_an_order_of_its_own(plan):
    gradplan_run(plan("recorder"), *ONE_HOT, "--epochs", 3, "--save-state", "state")
    assert_array_equal(load_file("state")["visits"], 3)
    assert (metadata("state")["step"], metadata("state")["epoch"]) == ("9", "3")

    first = last_batch(plan("recorder"), "--epochs", 1)
    assert first != [16, 17, 18]
    assert first == last_batch(plan("recorder"), "--epochs", 1, "--seed", 0)
    assert first != last_batch(plan("recorder"), "--epochs", 1, "--seed", 1)
    assert first != last_batch(plan("recorder"), "--epochs", 2)


def test_training_skips_a_short_batch_that_has_no_variant_and_says_so(plan):
    process = gradplan_run(plan("skipping_recorder"), *ONE_HOT, "--steps", 3, "--save-state", "state")
    assert "skipping" in process.stderr and "--size rows=8,3" in process.stderr
    assert load_file("state")["visits"].tolist() == [2] * 8 + [1] * 8 + [0] * 3


def test_too_few_examples_for_any_batch_are_refused(plan):
    keep_rows(5)
    assert "--size rows=8,3,5" in refusal(plan("plain"), *DATA, "--epochs", 1)
    keep_rows(0)
    assert "no examples" in refusal(plan("plain"), *DATA, "--epochs", 1)


def test_the_seed_decides_the_initial_state(plan):
    weights = []
    for options in ((), ("--seed", 0), ("--seed", 1)):
        gradplan_run(plan("plain"), "--steps", 0, "--save-state", "state", *options)
        weights.append(load_file("state")["0.weight"].tolist())
    assert weights[0] == weights[1] != weights[2]


def test_too_many_threads_are_clamped_and_change_nothing(plan, tmp_path):
    gradplan_run(plan("dropout"), *DATA, "--epochs", 2, "--threads", 1, "--save-state", "one")
    process = gradplan_run(plan("dropout"), *DATA, "--epochs", 2, "--threads", 9, "--save-state", "many")
    assert "using 2 threads, not 9" in process.stderr
    assert (tmp_path / "one").read_bytes() == (tmp_path / "many").read_bytes()


# Evaluation


def test_evaluation_joins_outputs_and_averages_scalars_by_example(plan):
    process = gradplan_run(plan("plain"), "--entry", "eval", *DATA, "--state", "torch", "--output", "out")
    module = torch_classifier().eval()
    loss = pytest.approx(torch_loss(module, slice(None)).item(), rel=1e-5)
    assert scalars(process) == {"loss": loss}
    assert load_file("out")["loss"] == loss
    assert_allclose(load_file("out")["logits"], module(torch.tensor(X)).detach(), atol=1e-5)


def test_evaluation_averages_nothing_in_silence(plan):
    keep_rows(16)
    process = gradplan_run(plan("summaries"), "--input", "x=x.npy", "--output", "out")
    outputs, batches = load_file("out"), X[:16].reshape(2, 8, 6)
    assert_array_equal(outputs["pairs"], X[:16].reshape(48, 2))
    assert_array_equal(outputs["peaks"], batches.max(1))
    assert scalars(process)["count"] == (batches > 0).sum()
    assert "'count' is the sum of 2 batches" in process.stderr
    assert scalars(process)["peak"] == pytest.approx(batches.max((1, 2)).mean())
    assert re.search(rf"'peak' is the mean of 2 batches .* greatest {batches.max():.7g}", process.stderr)


def test_evaluation_refuses_a_short_batch_that_has_no_variant(plan, tmp_path):
    assert "--size rows=8,3" in refusal(plan("no_short_batch"), "--entry", "eval", *DATA, "--output", "out")
    assert not (tmp_path / "out").exists()


def test_an_entry_needs_only_its_own_inputs_and_set_gives_a_scalar(plan):
    predict = (plan("plain"), "--entry", "predict", "--state", "torch", "--output", "out")
    expected = -2.5 * torch_classifier().eval()(torch.tensor(X)).detach()
    for inputs in (("--input", "x=x.npy"), DATA):
        gradplan_run(*predict, *inputs, "--set", "gain=-2.5")
        assert_allclose(load_file("out")["scaled"], expected, atol=1e-5)
    assert "--set gain=" in refusal(*predict, *DATA)


# Input files


def test_every_form_of_the_same_data_gives_the_same_result(plan, tmp_path):
    np.save("fortran.npy", np.asfortranarray(X.astype(">f8")))
    np.save("column.npy", LABEL.astype(np.float16)[:, None])
    save_file({"x": X, "label": LABEL}, "both")
    (tmp_path / "x.idx").write_bytes(struct.pack(">III", 0xD02, ROWS, 6) + X.astype(">f4").tobytes())
    labels = struct.pack(">II", 0x801, ROWS) + LABEL.astype(np.uint8).tobytes()
    (tmp_path / "label.gz").write_bytes(gzip.compress(labels[:10]) + gzip.compress(labels[10:]))

    expected = gradplan_run(plan("plain"), *DATA, "--epochs", 2).stdout
    for x, label in (("fortran.npy", "column.npy"), ("both", "both"), ("x.idx", "label.gz")):
        process = gradplan_run("--epochs", 2, "--input", f"x={x}", f"label={label}", plan("plain"))
        assert process.stdout == expected


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("zip64_limit", [zipfile.ZIP64_LIMIT, 10])  # past which it is a large archive
def test_an_npz_serves_inputs_by_their_names_or_by_its_own(plan, save, zip64_limit, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_limit)
    save("all.npz", LABEL, x=np.asfortranarray(X), classes=np.array(["cat", None]))
    train = (plan("plain"), "--epochs", 2, "--input", "x=all.npz")
    expected = gradplan_run(plan("plain"), *DATA, "--epochs", 2).stdout
    assert gradplan_run(*train, "--input", "label=all.npz:arr_0").stdout == expected
    assert "choose one with --input label=all.npz:NAME" in refusal(*train, "--input", "label=all.npz")
    assert "'classes' of 'all.npz' has NumPy's dtype" in refusal(*train, "--input", "label=all.npz:classes")
    assert "same file" in refusal(plan("plain"), "--input", "x=all.npz:x", "--output", "all.npz")


def test_a_damaged_npz_and_a_pytorch_archive_are_refused(plan, tmp_path):
    train = (plan("plain"), "--epochs", 1, "--input", "label=label.npy", "--input", "x=x.npz")
    np.savez("x.npz", X)
    whole = (tmp_path / "x.npz").read_bytes()
    for contents, cause in (
        (whole[:-30], "truncated"),
        (whole.replace(X[3].tobytes(), bytes(24)), "checksum"),
    ):
        (tmp_path / "x.npz").write_bytes(contents)
        assert cause in refusal(*train)
    torch.save(torch.tensor(X), "x.npz")
    assert "torch.save" in refusal(*train)


@pytest.mark.parametrize(
    ("file", "contents", "cause"),
    [
        ("x.npy", X[:, :5], "'x' is f32[8,6], but 'x.npy' has the shape [19,5]"),
        ("label.npy", LABEL[:8], "19 examples in 'x.npy', but 'label' has 8"),
        ("label.npy", np.append(LABEL[1:], 2**32), "4294967296 at [18], which i32 cannot represent"),
        ("label.npy", np.append(LABEL[1:], 0.5), "0.5 at [18]"),
        ("label.npy", LABEL.astype(str), "dtype '<U"),
    ],
)
def test_bad_data_is_refused_before_any_step(plan, tmp_path, file, contents, cause):
    np.save(file, contents)
    assert cause in refusal(plan("plain"), *DATA, "--steps", 3, "--save-state", "state", "--save-every", 1)
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize("name", ["plain", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_bad_label_is_named_and_the_steps_before_it_are_kept(plan, name):
    simulate = name == "cuda"
    gradplan_run(plan(name), *DATA, "--steps", 1, "--save-state", "good", simulate=simulate)
    np.save("label.npy", np.where(np.arange(ROWS) == 13, 77, LABEL))
    message = refusal(plan(name), *DATA, "--steps", 3, "--save-state", "kept", simulate=simulate)
    assert re.search(r"\.json:\d+: node 'loss': label 77 at index \[5\] .* 0 to 3", message)
    assert "row 13 of 'label.npy'" in message
    np.testing.assert_equal(load_file("kept"), load_file("good"))
    assert "row 13 of 'label.npy'" in refusal(plan(name), *DATA, "--epochs", 1, simulate=simulate)


# State


@pytest.mark.parametrize(
    ("rows", "option", "half"), [(ROWS, "--steps", 50), (ROWS, "--epochs", 2), (16, "--epochs", 25)]
)
def test_two_halves_equal_the_whole_bit_for_bit(plan, tmp_path, rows, option, half):
    keep_rows(rows)  # 25 shuffled epochs of 16 are 50 steps
    train = (plan("dropout"), *DATA, option)
    gradplan_run(*train, 2 * half, "--seed", 5, "--save-state", "whole")
    gradplan_run(*train, half, "--seed", 5, "--save-state", "halves")
    gradplan_run(*train, half, "--state", "halves", "--save-state", "halves")
    assert (tmp_path / "halves").read_bytes() == (tmp_path / "whole").read_bytes()


def test_the_position_holds_for_the_same_entry_and_data_only(plan):
    last_batch(plan("recorder"), "--steps", 1, "--save-state", "state")
    resume = (plan("recorder"), "--steps", 1, "--state", "state", "--save-state", "next")
    assert last_batch(*resume) == list(range(8, 16))
    assert last_batch(*resume, "--entry", "other") == list(range(8))
    np.save("one_hot.npy", np.diag([1.0] * (ROWS - 1) + [2.0]))
    assert last_batch(*resume) == list(range(8))
    assert metadata("next")["step"] == "2"


def test_evaluation_starts_at_the_top_and_leaves_the_position_alone(plan, tmp_path):
    gradplan_run(plan("plain"), *DATA, "--steps", 1, "--save-state", "state")
    options = ("--entry", "eval", "--state", "state", "--save-state", "after", "--output", "out")
    gradplan_run(plan("plain"), *DATA, *options)
    assert load_file("out")["logits"].shape == (ROWS, 4)
    assert (tmp_path / "after").read_bytes() == (tmp_path / "state").read_bytes()


def test_what_was_set_holds_until_it_is_set_again(plan, tmp_path):
    train = (plan("plain"), *DATA, "--steps")
    resume = ("--state", "parts", "--save-state", "parts")
    gradplan_run(*train, 3, "--set", "lr=0.001", "--save-state", "whole")
    gradplan_run(*train, 1, "--set", "lr=0.001", "--save-state", "parts")
    for _ in range(2):
        assert "lr is 0.001" in gradplan_run(*train, 1, *resume).stderr
    assert (tmp_path / "parts").read_bytes() == (tmp_path / "whole").read_bytes()
    gradplan_run(*train, 1, *resume, "--set", "lr=0.1")
    assert "note" not in gradplan_run(*train, 1, *resume).stderr


@pytest.mark.parametrize(("version", "used"), [("1", "0.5"), ("2", "0.1")])
def test_a_new_plans_own_rate_holds_unless_the_old_one_may_have_been_set(plan, version, used):
    gradplan_run(plan("plain"), *DATA, "--steps", 1, "--save-state", "state")
    changes = {"gradplan_state_format": version, "hyperparameter.lr": "0.5"}
    save_file(load_file("state"), "old", metadata("state") | changes)
    process = gradplan_run(plan("plain"), *DATA, "--steps", 1, "--state", "old", "--save-state", "new")
    assert metadata("new")["hyperparameter.lr"] == used
    assert "0.5" in process.stderr


def test_a_missing_parameter_is_an_error_unless_asked_for(plan):
    state = load_file("torch")
    del state["3.bias"]
    save_file(state, "part")
    load = (plan("plain"), "--steps", 0, "--state", "part", "--save-state", "state")
    assert "lacks '3.bias'" in refusal(*load)
    assert "3.bias" in gradplan_run(*load, "--partial-state").stderr
    assert_array_equal(load_file("state")["3.weight"], state["3.weight"])


def test_a_wrapped_modules_bf16_state_loads(plan):
    state = torch_classifier().bfloat16().state_dict()
    safetensors.torch.save_file({f"module.{key}": value for key, value in state.items()}, "wrapped")
    assert gradplan_run(plan("plain"), "--steps", 0, "--state", "wrapped", "--save-state", "s").stderr == ""
    assert_array_equal(load_file("s")["0.weight"], state["0.weight"].float())


def test_a_state_of_another_shape_or_a_newer_format_is_refused(plan):
    state = load_file("torch")
    save_file(state | {"0.weight": state["0.weight"].T.copy()}, "turned")
    assert "[6,5], but the plan's is [5,6]" in refusal(plan("plain"), "--steps", 0, "--state", "turned")
    save_file(state, "newer", {"gradplan_state_format": "3"})
    assert "format version 3" in refusal(plan("plain"), "--steps", 0, "--state", "newer")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_a_state_that_resumes_exactly(plan, tmp_path, stop):
    train = (plan("dropout"), *DATA)
    with start(*train, *FOREVER, "--save-state", "state", "--save-every", 1000) as process:
        while not (tmp_path / "state").exists() and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(stop)
    if stop == signal.SIGKILL:
        assert int(metadata("state")["step"]) % 1000 == 0
    else:
        assert process.returncode == 0
    epochs = int(metadata("state")["epoch"]) + 1
    gradplan_run(*train, "--epochs", 1, "--state", "state", "--save-state", "state")
    gradplan_run(*train, "--epochs", epochs, "--save-state", "whole")
    assert (tmp_path / "state").read_bytes() == (tmp_path / "whole").read_bytes()


def test_the_state_loads_after_kill_9_at_any_moment(plan, tmp_path):
    train = (plan("dropout"), *DATA, "--state", "state", "--save-state", "state")
    gradplan_run(plan("dropout"), "--steps", 0, "--save-state", "state")
    for delay in np.random.default_rng(0).uniform(0, 0.005, 100):
        saved = (tmp_path / "state").stat().st_mtime_ns
        with start(*train, *FOREVER, "--save-every", 1) as process:
            while (tmp_path / "state").stat().st_mtime_ns == saved and process.poll() is None:
                time.sleep(0.001)
            time.sleep(delay)
            process.kill()
        assert process.returncode == -signal.SIGKILL  # so it had loaded what the last one left

    epochs = int(metadata("state")["epoch"]) + 1
    gradplan_run(*train, "--epochs", 1)
    gradplan_run(plan("dropout"), *DATA, "--epochs", epochs, "--save-state", "whole")
    assert (tmp_path / "state").read_bytes() == (tmp_path / "whole").read_bytes()


def test_a_save_that_finds_no_room_keeps_the_previous_file(plan, tmp_path):
    train = (plan("plain"), *DATA, "--steps", 1, "--save-state", "state")
    gradplan_run(*train)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (500, 500))
    with start(*train, "--state", "state", preexec_fn=limit, stderr=subprocess.PIPE) as process:
        assert b"cannot write 'state': File too large" in process.stderr.read()
    assert process.returncode == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_data_file_that_is_cut_short_in_mid_run_is_an_error(plan, tmp_path):
    options = (*FOREVER, "--save-state", "state", "--save-every", 1000)
    with start(plan("plain"), *DATA, *options, stderr=subprocess.PIPE) as process:
        while not (tmp_path / "state").exists() and process.poll() is None:
            time.sleep(0.001)
        os.truncate("x.npy", 0)
        assert b"error: a file that is in use was cut short" in process.stderr.read()
    assert process.returncode == 1


# The command line


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--entry", "evl"), "did you mean 'eval'"),
        (("--input", "lable=label.npy"), "did you mean 'label'"),
        (("--set", "LR=1"), "did you mean 'lr'"),
        ((*DATA, *FOREVER, "--set", "lr=-0.1"), "--set lr must be at least 0, but is -0.1"),
        ((*DATA, *FOREVER, "--set", "lr=inf"), "--set lr must be finite"),
        (("--input", "x=x.npy"), "--input label=FILE"),
        (("--input", "x=absent.npy"), "cannot read 'absent.npy'"),
        ((*DATA, *FOREVER, "--save-state", "absent/state"), "cannot write 'absent/state'"),
        ((*DATA, *FOREVER, "--output", "./x.npy"), "the same file"),
    ],
)
def test_options_that_do_not_suit_the_plan_are_explained(plan, options, cause):
    assert cause in refusal(plan("plain"), *options)


def test_a_damaged_plan_is_refused(plan, tmp_path):
    (tmp_path / "cut.gplan").write_bytes(plan("plain").read_bytes()[:-1])
    assert "truncated" in refusal("cut.gplan", *DATA)
    assert "not a gradplan plan" in refusal("x.npy", *DATA)


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "p.gplan --unknown",
        "p.gplan --steps 1 --epochs 1",
        "p.gplan --steps -1",
        "p.gplan --steps 1.5",
        "p.gplan --threads 0",
        "p.gplan --input x.npy",
        "p.gplan --input x=a --input x=b",
        "p.gplan --set lr=fast",
        "p.gplan --save-every 5",
    ],
)
def test_wrong_usage_exits_with_2(arguments):
    assert "--help" in gradplan_run(*arguments.split(), status=2).stderr


def test_the_trace_has_every_launch(plan, tmp_path):
    keep_rows(8)
    gradplan_run(plan("plain"), *DATA, "--steps", 2, "--trace", "trace")
    report = json.loads(gradplan("inspect", plan("plain"), "--json").stdout)["entries"]["train"]
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert len(events) == 2 * report["kernels"]
    assert sum(event["args"]["flops"] for event in events) == 2 * report["flops"]
    assert any("plain.json:" in event["args"]["source"] for event in events)


@pytest.mark.parametrize("form", ["json", "gpir"])
def test_no_folder_of_the_model_goes_into_a_plan_page_or_trace(plan, tmp_path, form):
    model = tmp_path / "secret" / f"model.{form}"
    model.parent.mkdir()
    text = gradplan("dump", plan("summaries").with_suffix(".json"), "--after", "frontend").stdout
    model.write_text(json.dumps(SUMMARIES) if form == "json" else text.replace("summaries.json", str(model)))
    gradplan("compile", model, "-o", "plan")
    gradplan("inspect", tmp_path / "plan", "--html", "page")
    gradplan_run(tmp_path / "plan", "--input", "x=x.npy", "--steps", 1, "--trace", "trace")
    for name in ("plan", "page", "trace"):
        contents = (tmp_path / name).read_bytes()
        assert model.name.encode() in contents and b"secret" not in contents


def test_the_profile_accounts_for_every_launch(plan):
    keep_rows(8)
    lines = gradplan_run(plan("plain"), *DATA, "--steps", 5, "--profile").stdout.splitlines()
    report = json.loads(gradplan("inspect", plan("plain"), "--json").stdout)["entries"]["train"]
    start = next(index for index, line in enumerate(lines) if line.startswith("limits: "))
    *kernels, step = (line.split() for line in lines[start + 2 :])
    assert sum(int(row[2]) for row in kernels) == int(step[2]) == report["kernels"]
    assert sum(float(row[1].rstrip("%")) for row in kernels) == pytest.approx(100, abs=0.05 * len(kernels))
    assert all(0 <= int(row[5].rstrip("%")) <= 100 for row in kernels)
    assert any("plain.json:" in " ".join(row[7:]) for row in kernels)


def test_piped_progress_is_plain_lines(plan):
    lines = gradplan_run(plan("plain"), *DATA, "--epochs", 2).stderr
    assert re.fullmatch(r"(train: step \d/6  loss [\d.]+  [\w. ]+ examples/s  [\w.: ]+\n)+", lines)


@pytest.mark.parametrize("columns", [120, 40])
def test_a_terminal_gets_a_bar_that_fits(plan, columns):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    shown = b""
    environment = os.environ | {"TERM": "xterm", "LC_ALL": "C"}
    with start(plan("plain"), *DATA, *FOREVER, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with suppress(OSError):  # Reading fails once the program has closed the terminal.
            while True:
                shown += os.read(ours, 4096)
                process.terminate()
    os.close(ours)
    frames = re.findall(r"\r([^\r]*)\x1b\[K", shown.decode())
    assert max(map(len, frames)) < columns
    bar = r"train [#-]+ step \d+/3000000000  loss \S+  .* examples/s  [\d:]+ left"
    assert re.fullmatch(bar if columns == 120 else r"step \d+/3000000000  loss .*", frames[0])
