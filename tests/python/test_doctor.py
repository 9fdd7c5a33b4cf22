"""`gradplan doctor`, on machines that have everything, nothing, or something broken."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradplan
from programs import ROOT, STAND_INS, program_path, run

NOWHERE = "/nowhere/lib.so"


def parsed(printed):
    return dict(re.split(r"  +", line, maxsplit=1) for line in printed.splitlines())


def doctor(*, status=0, **variables):
    """With the simulated GPU, and with a Python that is quick to fail."""
    environment = {"PYTHONHOME": "/nowhere"} | {f"GRADPLAN_{key}": value for key, value in variables.items()}
    return parsed(run("gradplan", "doctor", simulate=True, status=status, env=environment).stdout)


def doctor_with_path(program, path, **variables):
    environment = {"PATH": str(path), "GRADPLAN_CUDA_DRIVER": NOWHERE, **variables}
    done = subprocess.run([program, "doctor"], env=environment, capture_output=True, text=True, check=True)
    return parsed(done.stdout)


def test_it_needs_no_gpu_and_no_python(tmp_path):
    report = doctor_with_path(program_path("gradplan"), tmp_path)
    assert report["gradplan"] == gradplan.__version__
    assert report["PyTorch"] == "not found: there is no python3"
    assert report["Step on CPU"].startswith("ok: compiled for x86-64-v")
    assert "Step on GPU 0" not in report


def test_it_names_the_pytorch_on_the_path():
    report = doctor_with_path(
        program_path("gradplan"), Path(sys.executable).parent, PYTHONPATH=str(ROOT / "frontend/python")
    )
    assert report["PyTorch"].startswith(f"torch {torch.__version__}, ")
    assert report["Package"] == f"gradplan {gradplan.__version__}, {ROOT}/frontend/python/gradplan"


def test_it_prefers_the_python_beside_it_and_says_if_that_lacks_pytorch(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (tmp_path / "bin/gradplan").symlink_to(program_path("gradplan"))
    report = doctor_with_path(tmp_path / "bin/gradplan", Path(sys.executable).parent)
    assert report["Python"].endswith(f"{tmp_path}/bin/python3")
    assert report["PyTorch"] == "cannot import torch (No module named 'torch')"
    assert report["Step on CPU"].startswith("ok")


@pytest.mark.cuda
def test_it_names_the_libraries_and_trains_on_each_gpu():
    report = doctor(SIMULATOR_DEVICES="2", SIMULATOR_SM="87", SIMULATOR_DRIVER_VERSION="12080")
    assert report["Driver"] == f"for CUDA 12.8, {STAND_INS}/libsimulated_cuda.so"
    assert report["PyTorch"] == "unknown: python3 failed"
    for gpu in "01":
        assert re.search("sm_87, .* free of 16", report[f"GPU {gpu}"])
        assert report[f"Step on GPU {gpu}"].startswith("ok: compiled for sm_86")
    for name in ("cuBLASLt", "cuDNN", "NCCL"):
        if (library := STAND_INS / f"libsimulated_{name.lower()}.so").exists():
            assert re.fullmatch(rf"\d\d?\.\d+\.\d+, {re.escape(str(library))}", report[name])


@pytest.mark.cuda
def test_it_says_what_is_missing(tmp_path):
    missing = {f"GRADPLAN_{name}": NOWHERE for name in ("CUBLASLT", "CUDNN", "NCCL")}
    report = doctor_with_path(program_path("gradplan"), tmp_path, **missing)
    for name in ("Driver", "cuBLASLt", "cuDNN", "NCCL"):
        assert report[name].startswith(f"not found ({NOWHERE}: ")
    assert report["GPUs"] == "none"


@pytest.mark.cuda
def test_what_cannot_be_used_is_no_failure():
    assert doctor(SIMULATOR_DEVICES="0")["GPUs"] == "none"
    assert doctor(SIMULATOR_SM="75")["Step on GPU 0"] == "not usable: gradplan needs sm_80 or newer"


@pytest.mark.cuda
def test_a_step_that_fails_is_a_failure():
    report = doctor(status=1, SIMULATOR_MEMORY="4096")
    assert report["Step on CPU"].startswith("ok")
    assert report["Step on GPU 0"].startswith("FAILED: too little GPU memory")
