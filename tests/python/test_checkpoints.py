"""gradplan-run reads weights as users have them, and loses nothing when it writes them."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn
from torch.testing import assert_close

import gradplan
import programs
from programs import gradplan_run

X = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
DATA = ("--input", "x=x.npy")
IN_PLACE = ("--state", "state", "--save-state", "state")
WEIGHTS = {"fc.weight": torch.tensor([[0.5, -1.0, 2.0]]), "fc.bias": torch.tensor([0.25])}
MODEL = {
    "format": 1,
    "inputs": {"x": "f32[4,3]"},
    "buffers": {"lowest": {"type": "f32[2]", "init": "inf"}, "mask": "f32[2]"},
    "graph": [
        {"name": "fc", "op": "linear", "out_features": 1},
        {"op": "square"},
        {"name": "loss", "op": "mean"},
        {"name": "lower", "op": "minimum", "args": ["lowest", "mask"]},
        {"name": "decayed", "op": "mul", "args": ["mask", 0.5]},
    ],
    "entries": {
        name: {"minimize": "loss", "optimizer": {"type": "sgd", "lr": 0.1}, "outputs": outputs}
        for name, outputs in (("train", ["loss"]), ("quiet", []))
    }
    | {"eval": {"outputs": ["loss"]}, "track": {"updates": {"lowest": "lower", "mask": "decayed"}}},
}
BUFFERS = {"lowest": torch.full([2], math.inf), "mask": torch.tensor([0, -math.inf])}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    model = tmp_path_factory.mktemp("plans") / "model.json"
    model.write_text(json.dumps(MODEL))
    programs.gradplan("compile", model, "-o", model.with_suffix(".gplan"))
    return model.with_suffix(".gplan")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    save_file(WEIGHTS | BUFFERS, "state")


def metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def refusal(*arguments):
    return gradplan_run(*arguments, status=1).stderr.splitlines()[-1]


def spoil_the_second_batch():
    np.save("x.npy", X.index_fill(0, torch.tensor(5), math.nan))


# NaN and infinity


@pytest.mark.parametrize(("entry", "cause"), [("train", "the loss is inf at step"), ("quiet", "' holds nan")])
def test_a_run_that_diverges_fails_and_leaves_the_checkpoint(plan, entry, cause):
    before = Path("state").read_bytes()
    diverge = (plan, *DATA, "--entry", entry, "--steps", 300, "--set", f"{entry}.lr=50")
    message = refusal(*diverge, *IN_PLACE)
    assert cause in message and "'state' was not written" in message
    assert Path("state").read_bytes() == before
    assert cause in refusal(*diverge)


@pytest.mark.parametrize("entry", ["train", "quiet"])
def test_nan_in_the_data_keeps_the_last_state_that_was_saved(plan, entry):
    spoil_the_second_batch()
    gradplan_run(plan, *DATA, "--entry", entry, "--steps", 1, "--state", "state", "--save-state", "good")
    message = refusal(plan, *DATA, "--entry", entry, "--steps", 5, "--save-every", 1, *IN_PLACE)
    assert "nan at step 2; the state after step 1 is in 'state'" in message
    assert Path("state").read_bytes() == Path("good").read_bytes()


def test_an_evaluation_that_meets_nan_fails(plan):
    spoil_the_second_batch()
    assert "'loss' at nan" in refusal(plan, *DATA, "--entry", "eval")


def test_a_nan_loss_that_leaves_the_weights_finite_loses_no_training():
    module, label = nn.Linear(3, 2), torch.tensor([-100] * 4 + [0, 1, 1, 0])
    optimizer, loss = torch.optim.SGD(module.parameters(), 0.1), nn.CrossEntropyLoss()
    gradplan.compile(module, (X[:4], label[:4]), optimizer=optimizer, loss=loss).save("ignoring.gplan")
    np.save("label.npy", label)
    data = ("--input", "input=x.npy", "--input", "target=label.npy")
    assert "'loss' was nan at step 1" in refusal(
        "ignoring.gplan", *data, "--steps", 2, "--save-state", "trained"
    )
    loss(module(X[4:]), label[4:]).backward()
    optimizer.step()
    assert_close(load_file("trained"), dict(module.state_dict()))


def test_state_keeps_the_infinities_that_it_started_with(plan):
    gradplan_run(plan, "--entry", "track", "--steps", 0, "--save-state", "fresh")
    assert load_file("fresh")["lowest"].tolist() == [math.inf] * 2
    gradplan_run(plan, "--entry", "track", *IN_PLACE)
    assert load_file("state")["mask"].tolist() == [0, -math.inf]


def test_weights_that_are_nan_already_replace_nothing(plan):
    save_file(WEIGHTS | BUFFERS | {"fc.bias": torch.tensor([math.nan])}, "spoilt")
    assert "'fc.bias' holds nan" in refusal(plan, "--steps", 0, "--state", "spoilt", "--save-state", "state")
    assert_close(load_file("state"), WEIGHTS | BUFFERS)


@pytest.mark.parametrize("dtype", ["f64", "bf16", "f16"])
def test_a_buffer_of_any_float_type_may_not_overflow(dtype):
    Path("grow.gpir").write_text(
        f"""gpir 2
        state buffer @total: {dtype}[3] = constant(1)
        func @grow() {{
          %total = read {{state = "total"}} : {dtype}[3]
          %more = mul %total, 1000
          write %more {{state = "total"}}
        }}"""
    )
    programs.gradplan("compile", "grow.gpir", "-o", "grow.gplan")
    gradplan_run("grow.gplan", "--steps", 1, "--save-state", "grown")
    assert "holds inf" in refusal("grow.gplan", "--steps", 200, "--state", "grown", "--save-state", "grown")
    assert [tensor.tolist() for tensor in load_file("grown").values()] == [[1000] * 3]


def test_a_grad_scaler_may_skip_steps_but_not_for_ever():
    module, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(module.parameters(), 0.1)

    def train(x, updates=True):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = module(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        if updates:
            scaler.update()
        return loss

    partial_step = gradplan.compile_function(train, (X[:4], False), modules=module, optimizers=optimizer)
    with pytest.raises(gradplan.Error, match="only a part of a GradScaler"):
        partial_step.save("scaled.gplan")
    gradplan.compile_function(train, X[:4], modules=module, optimizers=optimizer).save("scaled.gplan")
    spoil_the_second_batch()
    run = ("scaled.gplan", *DATA, "--save-state", "scaled", "--steps")
    gradplan_run(*run, 7)
    assert load_file("scaled")["weight"].isfinite().all() and not load_file("scaled")["weight"].equal(
        module.weight
    )
    assert "ended with 'output' at nan" in refusal(*run, 8)
    np.save("x.npy", X * math.nan)
    assert "after 20 such steps" in refusal(*run, 100)
    assert metadata("scaled")["step"] == "8"


# What else a file holds


@pytest.mark.parametrize("target", ["state", "other"])
def test_unused_tensors_and_metadata_are_passed_on(plan, target):
    others = {
        "average.weight": torch.ones(1, 3, dtype=torch.float64),
        "quantized": torch.tensor([1.0, 0.5, -2.0]).to(torch.float8_e4m3fn),
        "spectrum": torch.tensor([1 + 2j]),
        "short": torch.tensor([7], dtype=torch.int16),
        "nothing": torch.zeros(0, 2),
    }
    save_file(WEIGHTS | BUFFERS | others, "state", {"format": "pt", "step": "warm-up"})
    for source in ("state", target):
        gradplan_run(plan, *DATA, "--steps", 3, "--save-every", 1, "--state", source, "--save-state", target)
    state = load_file(target)
    assert_close({name: state[name] for name in others}, others, rtol=0, atol=0)
    assert {"format": "pt", "original.step": "warm-up", "step": "6"}.items() <= metadata(target).items()


def test_a_file_keeps_its_names_and_another_gets_the_plans(plan):
    plain = WEIGHTS | BUFFERS | {"unused": torch.ones(1)}
    save_file({f"module.{name}": tensor for name, tensor in plain.items()}, "state")
    gradplan_run(plan, *DATA, "--steps", 1, "--state", "state", "--save-state", "other")
    gradplan_run(plan, *DATA, "--steps", 1, *IN_PLACE)
    assert load_file("other").keys() == plain.keys()
    assert_close(
        load_file("state"), {f"module.{name}": tensor for name, tensor in load_file("other").items()}
    )


def test_a_dtype_that_cannot_be_read_is_an_error_where_it_is_needed(plan):
    save_file(WEIGHTS | BUFFERS | {"fc.bias": torch.ones(1).to(torch.float8_e5m2)}, "state")
    assert "'fc.bias' of 'state' has the dtype F8_E5M2" in refusal(plan, "--steps", 0, *IN_PLACE)


# Folders and shards


def write_shards(stem="model"):
    Path("folder").mkdir()
    Path("folder/config.json").write_text("{}")
    shards = {f"{stem}-1.safetensors": WEIGHTS, f"{stem}-2.safetensors": BUFFERS | {"unused": torch.ones(2)}}
    for name, tensors in shards.items():
        save_file(tensors, f"folder/{name}", {"format": "pt"})
    index = Path(f"folder/{stem}.safetensors.index.json")
    places = {tensor: name for name, tensors in shards.items() for tensor in tensors}
    index.write_text(json.dumps({"metadata": {"total_size": 40}, "weight_map": places}, indent=2))
    return index


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
def test_shards_load_from_their_folder_or_index_and_are_saved_as_one_file(plan, stem):
    for source in (write_shards(stem), "folder"):
        gradplan_run(plan, "--steps", 0, "--state", source, "--save-state", "whole")
        assert_close(load_file("whole"), WEIGHTS | BUFFERS | {"unused": torch.ones(2)})
        assert metadata("whole")["format"] == "pt"


def test_a_run_may_not_replace_a_part_of_a_sharded_model(plan):
    index = write_shards()
    load = (plan, "--steps", 0, "--state", "folder")
    assert "the index of --state" in refusal(*load, "--save-state", index)
    for option in ("--save-state", "--output"):
        assert "a shard of --state" in refusal(*load, option, "folder/model-2.safetensors")
    assert "such as 'folder/model.safetensors'" in refusal(*load, "--save-state", "folder")

    gradplan_run(plan, *DATA, "--steps", 1, "--state", "folder", "--save-state", "folder/model.safetensors")
    gradplan_run(plan, *DATA, "--steps", 1, "--state", "folder", "--save-state", "folder/model.safetensors")
    assert metadata("folder/model.safetensors")["step"] == "2"


def test_a_folder_or_index_that_is_not_whole_is_explained(plan):
    index = write_shards()
    load = (plan, "--steps", 0, "--state")
    torch.save(WEIGHTS, "weights.pt")
    assert "as torch.save writes" in refusal(*load, "weights.pt")
    assert "no 'weight_map'" in refusal(*load, "folder/config.json")
    for place, cause in [
        ("model-2.safetensors", "lacks 'fc.bias', which"),
        ("model-3.safetensors", "cannot read 'folder/model-3.safetensors'"),
        ("../state", "not a file in its folder"),
    ]:
        index.write_text(json.dumps({"weight_map": {"fc.bias": place}}))
        assert cause in refusal(*load, "folder")
    index.unlink()
    assert "name one: model-1.safetensors, model-2.safetensors" in refusal(*load, "folder")
    for shard in Path("folder").glob("*.safetensors"):
        shard.rename(shard.with_suffix(".bin"))
    assert "save_model" in refusal(*load, "folder")


# Tied weights


class Autoencoder(nn.Module):
    """`save_model` keeps the name that sorts first, and the plan the one that was made first."""

    def __init__(self, is_tied=True):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(3, 3), nn.Linear(3, 3)
        if is_tied:
            self.decoder.weight = self.encoder.weight

    def forward(self, x):
        return (self.decoder(self.encoder(x).tanh()) - x).square().mean()


def save_autoencoder(is_tied):
    module = Autoencoder(is_tied)
    gradplan.compile(module, X, optimizer=torch.optim.SGD(module.parameters(), 0.1)).save("auto.gplan")


def after_a_step(module):
    module(X).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    return dict(module.state_dict())


@pytest.mark.parametrize("target", ["state", "other"])
def test_tied_weights_load_as_save_model_writes_them(target):
    save_autoencoder(is_tied=True)
    source, loaded = Autoencoder(), Autoencoder()
    save_model(source, "state")
    assert "encoder.weight" not in load_file("state")
    process = gradplan_run("auto.gplan", *DATA, "--state", "state", "--save-state", target)
    assert "note" not in process.stderr
    load_model(loaded, target)
    assert_close(dict(loaded.state_dict()), after_a_step(source))
    kept, dropped = ("decoder", "encoder") if target == "state" else ("encoder", "decoder")
    assert metadata(target)[f"{dropped}.weight"] == f"{kept}.weight"


@pytest.mark.parametrize("dropped", [None, "encoder.weight", "decoder.weight"])
def test_a_tied_weight_may_have_any_of_its_names_and_leaves_no_stale_copy(dropped):
    save_autoencoder(is_tied=True)
    source = Autoencoder()
    save_file({name: each.clone() for name, each in source.state_dict().items() if name != dropped}, "state")
    gradplan_run("auto.gplan", *DATA, *IN_PLACE)
    assert_close(
        load_file("state"), {name: each for name, each in after_a_step(source).items() if name != dropped}
    )


def test_weights_that_differ_cannot_be_tied():
    save_autoencoder(is_tied=True)
    save_model(Autoencoder(is_tied=False), "state")
    assert "one tied tensor" in refusal("auto.gplan", *DATA, *IN_PLACE)


def test_weights_that_the_file_ties_may_be_trained_apart():
    save_autoencoder(is_tied=False)
    source, apart = Autoencoder(), Autoencoder(is_tied=False)
    save_model(source, "state")
    apart.load_state_dict(source.state_dict())
    gradplan_run("auto.gplan", *DATA, *IN_PLACE)
    assert_close(load_file("state"), after_a_step(apart))
    assert "encoder.weight" not in metadata("state")
