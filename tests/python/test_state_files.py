"""`load_state`, `save_state` and `state_dict`, with sharded state. tools/replica-check kills more ranks."""

import json
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from safetensors.torch import load_file, save_file
from torch import nn

import gradplan
from following import assert_close
from large_models import Tied, all_batches, assert_same_state, batch, clipping_step, with_twin
from ranks import IS_THOROUGH, on_ranks


def on_meta(*sizes):
    with torch.device("meta"):
        module = Tied(*sizes)
    return module, torch.optim.AdamW(module.parameters())


def resume(rank, path, counts, uses_checkpoint):
    """`counts` has the ranks of each run so far, and then of this one."""
    _, _, twin, twin_optimizer = with_twin(Tied())
    module, optimizer = on_meta()
    if uses_checkpoint and len(counts) > 1:
        checkpoint.load(
            gradplan.state_dict(module, optimizer, device="cpu"), checkpoint_id=path.parent / "last"
        )
    else:
        assert gradplan.load_state(path, module, optimizer).get("runs", "0") == str(len(counts) - 1)
        with pytest.raises(RuntimeError, match="gets its values when"):
            module.table.weight.sum()
    step = gradplan.jit(clipping_step(module, optimizer), replicas=counts[-1], shard_parameters=True)
    for number, count in enumerate(counts):
        batches = [torch.cat(x) for x in zip(*(batch(each, number) for each in range(count)), strict=True)]
        expected = clipping_step(twin, twin_optimizer)(*batches)
    assert_close(step(*batch(rank, number)), expected)
    if uses_checkpoint:
        checkpoint.save(gradplan.state_dict(module, optimizer), checkpoint_id=path.parent / "last")
    else:
        gradplan.save_state(path, module, optimizer, metadata={"runs": str(len(counts))})
        assert_close(load_file(path)["layers.1.weight"], twin.layers[1].weight)
        with pytest.raises(gradplan.Error, match="cannot write"):
            gradplan.save_state(path / "below", module, optimizer)
    assert_same_state(module, optimizer, twin, twin_optimizer)


@pytest.mark.parametrize("uses_checkpoint", [False, True])
def test_a_meta_model_loads_into_shards_and_resumes_on_other_ranks(tmp_path, uses_checkpoint):
    gradplan.save_state(path := tmp_path / "state.safetensors", Tied())
    for runs in range(1, 4 if IS_THOROUGH else 3):
        counts = (3, 2, 1)[:runs]
        on_ranks(counts[-1], resume, path, counts, uses_checkpoint)


def test_a_folder_of_narrow_shards_loads_and_an_eager_run_resumes(tmp_path):
    module, optimizer, twin, twin_optimizer = state = with_twin(Tied())
    tensors = {name: each.detach().bfloat16() for name, each in Tied().named_parameters()}
    places = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for place in set(places.values()):
        save_file({name: each for name, each in tensors.items() if places[name] == place}, tmp_path / place)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    gradplan.load_state(tmp_path, twin)
    assert_close(dict(twin.named_parameters()), {name: each.double() for name, each in tensors.items()}, 0)

    twin_optimizer.param_groups[0]["lr"] = 0.03
    clipping_step(twin, twin_optimizer)(*all_batches())
    gradplan.save_state(tmp_path / "state", twin, twin_optimizer)
    gradplan.load_state(tmp_path / "state", module, optimizer)
    assert_close(*(clipping_step(*each)(*all_batches(1)) for each in (state[:2], state[2:])))
    assert_same_state(*state)


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    gradplan.save_state(path := tmp_path / "state", Tied())
    (tmp_path / "short").write_bytes(path.read_bytes()[:-8])
    with torch.device("meta"):
        rotary = Tied()
        rotary.register_buffer("angles", torch.ones(3), persistent=False)
    for source, module, message in (
        (path, on_meta(20)[0], r"'table.weight' is torch.float64 \(37, 19\)"),
        (path, on_meta(19, 3)[0], "lacks 'layers.2.weight', 'layers.2.bias'"),
        (path, on_meta(19, 1)[0], "the model has no 'layers.1.weight'"),
        (path, rotary, "no state file holds 'angles'"),
        (tmp_path / "short", on_meta()[0], "does not fit in short"),
    ):
        with pytest.raises(gradplan.Error, match=f"test_state_files.py.*{message}"):
            gradplan.load_state(source, module)
        assert all(each.is_meta for each in module.parameters())


def save_until_killed(rank, path, victim, delay):
    """Each save has one number in every element, so a file that mixes two shows it."""
    module = nn.Linear(1024, 1024, bias=False)
    gradplan.save_state(path, module.apply(lambda each: each.weight.data.zero_()))
    gradplan.load_state(path, module := module.to("meta"))
    (part,) = gradplan.state_dict(module)["weight"].boxes.values()
    dist.barrier()
    if rank == victim:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    saved, end = 0, time.monotonic() + 60
    with pytest.raises(gradplan.Error, match="lost contact"):
        while time.monotonic() < end:
            part.fill_(saved + 1)
            gradplan.save_state(path, module, metadata={"number": str(saved + 1)})
            saved += 1
    return saved


@pytest.mark.parametrize("trial", range(40 if IS_THOROUGH else 2))
def test_killing_a_rank_while_it_saves_leaves_the_last_state_whole(tmp_path, trial):
    path, victim = tmp_path / "state", trial % 2
    saved = on_ranks(2, save_until_killed, path, victim, random.Random(trial).uniform(0.02, 0.3))[1 - victim]
    module = nn.Linear(1024, 1024, bias=False)
    number = int(gradplan.load_state(path, module).get("number", 0))
    assert number in (saved, saved + 1)
    assert torch.equal(load_file(path)["weight"], torch.full_like(module.weight, number))
