"""How gradplan-run finds cuBLASLt, and says that it ran."""

import json
import shutil

import numpy as np
import pytest
import torch
from benchmarks.cuda_plans import find_ptxas

import gradplan
from eager_reference import run_saved
from programs import STAND_INS, gradplan_run

pytestmark = pytest.mark.cuda


def test_pips_copy_is_found_behind_one_that_does_not_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = torch.ones(1024, 1024)
    gradplan.compile_function(lambda x: x @ x, x, target="cuda").save("plan.gplan")
    np.save("x.npy", x.numpy())
    packages = tmp_path / "venv/lib/python3.12/site-packages/nvidia"
    places = {"cuda": "cu13/lib/libcublasLt.so.13", "cublaslt": "cublas/lib/libcublasLt.so.12"}
    for stand_in, place in places.items():
        (packages / place).parent.mkdir(parents=True)
        shutil.copy(STAND_INS / f"libsimulated_{stand_in}.so", packages / place)
    (tmp_path / "venv/bin").mkdir()
    variables = {
        "PATH": str(tmp_path / "venv/bin"),
        "GRADPLAN_CUBLASLT": "",
        "GRADPLAN_CUDA_DRIVER": str(STAND_INS / "libsimulated_cuda.so"),
    }
    done = gradplan_run(
        "plan.gplan", "--input=x=x.npy", "--steps=1", "--trace=trace", "--profile", env=variables
    )
    assert "cuBLASLt ran 1 of the 1 products" in done.stdout + done.stderr
    (event,) = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert event["args"]["cublaslt"] is True


def test_a_saved_plan_has_a_cubin_and_falls_back_on_its_ptx(tmp_path, monkeypatch):
    x, path = torch.arange(8.0), tmp_path / "plan.gplan"
    step = gradplan.compile_function(lambda x: x * x, x, target="cuda")
    monkeypatch.setenv("GRADPLAN_PTXAS", "")
    step.save(path)
    assert b"\x7fELF" not in path.read_bytes()
    monkeypatch.setenv("GRADPLAN_PTXAS", str(tmp_path / "absent"))
    with pytest.raises(gradplan.Error, match="made no cubin for sm_80"):
        step.save(path)
    monkeypatch.setenv("GRADPLAN_PTXAS", find_ptxas())
    step.save(path)
    assert b"\x7fELF" in path.read_bytes()
    (result,) = run_saved(
        path, {"x": x}, tmp_path, simulate=True
    ).values()  # the simulator refuses every cubin
    assert torch.equal(result, x * x)
