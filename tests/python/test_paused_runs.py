"""Traces with pauses, run through the native interface."""

import json
from array import array

import pytest
import torch

from gradplan import DataError
from gradplan._native import Block, Plan, ReplicaGroup, Runner, RunnerCall


def node(op, out=None, **args):
    declared = [] if out is None else [dict(zip(("v", "dtype", "shape"), out, strict=True))]
    return {"op": op, "args": args, "out": declared, "loc": None}


NODES = [
    node("input", (0, "bf16", [2]), name="x"),
    node("input", (1, "f32", [0]), name="empty"),
    node("input", (2, "bool", []), name="allowed", after=3),
    node("read", (3, "f32", [2]), state="w", after=4),
    node("constant", (4, "f32", [2]), values=[5.0, 6.0]),
    node("pause", name="input", value={"v": 0}),
    node("pause", name="nothing", value={"v": 1}),
    node("pause", name="constant", value={"v": 4}),
    node("require", holds={"v": 2}, message="it is not allowed", shown=None),
    node("pause", name="checked", value={"v": 2}),
    node("pause", name="state", value={"v": 3}),
    node("write", state="w", value={"v": 4}),
]


class Run:
    def __init__(self):
        state = [{"name": "w", "dtype": "f32", "shape": [2], "role": "parameter"}]
        trace = {"state": state, "entries": [{"name": "train", "files": [], "nodes": NODES}]}
        plan = Plan.compile(json.dumps(trace).encode(), {"target": "cpu"})
        self.entry = plan.report()["entries"]["train"]
        self.runner = Runner(plan, ReplicaGroup())
        self.block = Block(self.runner.block_bytes + 1)
        self.tensors = {
            "w": torch.tensor([1.0, 2.0]),
            "x": torch.tensor([3.0, 4.0], dtype=torch.bfloat16),
            "allowed": torch.tensor(True),
            "input": torch.zeros(2, dtype=torch.bfloat16),
            "constant": torch.zeros(2),
            "checked": torch.tensor(False),
            "state": torch.zeros(2),
        }

    def __call__(self, from_pause, to_pause, absent=()):
        """Gives whether the run is done."""
        names = ["w", *(slot["name"] for slot in self.entry["inputs"] + self.entry["outputs"])]
        addresses = array("Q", [0 if name in absent else self.tensors[name].data_ptr() for name in names])
        call = RunnerCall(
            self.block.address, addresses.buffer_info()[0], None, 1, False, from_pause, to_pause
        )
        self.runner.run(call)
        return call.is_done


def test_a_pause_shows_any_value():
    run = Run()
    names = ["input", "nothing", "constant", "checked", "state"]
    assert run.entry["pauses"] == [{"name": name, "communicates": False} for name in names]
    assert not run(0, 3, absent=("w", "allowed"))
    assert run.tensors["input"].tolist() == [3, 4]
    assert run.tensors["constant"].tolist() == [5, 6]
    assert not run(3, 5)
    assert run.tensors["checked"].item()
    assert run.tensors["state"].tolist() == run.tensors["w"].tolist() == [1, 2]
    assert run(5, 0)
    assert run.tensors["w"].tolist() == [5, 6]
    assert run.tensors["state"].tolist() == [1, 2]


def test_a_failed_check_is_reported_at_the_next_pause():
    run = Run()
    run.tensors["allowed"].fill_(False)
    run(0, 3)
    with pytest.raises(DataError, match="it is not allowed"):
        run(3, 4, absent=("w",))
