"""A short rehearsal of tools/gpu-check, on the simulator."""

import json
import os
import subprocess
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
from benchmarks.gpu_check import saved_plans
from benchmarks.gpu_proxies.model import GUESSED, Launch
from benchmarks.gpu_proxies.refit import Measurement, close_share, refit
from benchmarks.gpu_proxies.sass import HotLoops

from programs import BUILD_DIR, ROOT
from simulated_gpu import simulator  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)

pytestmark = pytest.mark.cuda


def rehearse(folder, *arguments, **variables):
    places = "--out", folder, "--cache", os.environ["GRADPLAN_CACHE_DIR"]
    command = [ROOT / "tools/gpu-check", *arguments, "--rehearse", *places, "--workloads", "mlp"]
    environment = os.environ | {"GRADPLAN_BUILD_DIR": str(BUILD_DIR)} | variables
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)
    lines = [line for path in sorted(folder.iterdir()) for line in path.read_text().splitlines()]
    return done, {(record["check"], record["name"]): record for record in map(json.loads, lines)}


def test_the_checks_pass(tmp_path):
    done, records = rehearse(tmp_path, "first", "kernels")
    assert done.returncode == 0, done.stdout + done.stderr
    assert records["accuracy", "mlp tiny f32"]["error"] < 1e-4
    assert records["feature", "jit_with_reads"]["plans"] == 2
    assert records["cublaslt", "f16"]["by_cublaslt"] > 0
    assert records["cudnn", "bf16"]["by_cudnn"] >= 4
    assert "skipped" not in records["cubin", ""]
    kernels = records["kernels", "mlp default"]["kernels"]
    assert sum(each["launches"] for each in kernels) == records["compile", "mlp default tiny"]["launches"]
    measured = records["kernels", "mlp default"]["measurements"]
    assert {each["is_library"] for each in measured} == {False, True}
    assert all(each["us"] > 0 and each["model_us"] > 0 for each in measured)
    command = [ROOT / "tools/gpu-check", "refit", tmp_path / "kernels.jsonl"]
    assert "| `memory_rate` | 2.8e+12 |" in subprocess.check_output(command, text=True)


def test_refitting_finds_the_constants_behind_the_times():
    true = replace(GUESSED, memory_rate=2.1e12, launch_seconds=3e-6, mma_cycles=2.5, bf16_rate=500e12)
    launches = [
        Launch("dot", is_library, 132, 1, flops, size, 0, "bf16", HotLoops(150, 64, 20, 1024, [4]))
        for is_library, flops, size in product([False, True], [1e6, 1e10, 1e12], [10**4, 10**8, 10**9])
    ]
    measured = [Measurement.recorded(Measurement(each, each.seconds(true)).record()) for each in launches]
    fitted = refit(measured)
    assert close_share(measured, GUESSED) < 0.5
    assert close_share(measured, fitted) == 1
    assert (fitted.memory_rate, fitted.bf16_rate) == pytest.approx((2.1e12, 500e12), rel=0.02)
    assert fitted.tf32_rate == GUESSED.tf32_rate


@pytest.mark.fashion_mnist
def test_a_cnn_trains_on_tensor_cores_and_races(tmp_path):
    done, records = rehearse(tmp_path, "train", "race", "--precision", "default", "f16")
    assert done.returncode == 0, done.stdout + done.stderr
    for precision in ("default", "f16"):
        trained = records["train", precision]
        assert trained["mma"] > 0
        assert trained["losses"] == pytest.approx(trained["eagers_losses"], rel=5e-3)
        assert records["race", f"mlp {precision}"].keys() >= {"gradplan_ms", "eager_ms"}


def test_it_fails_if_cublaslt_never_ran(simulator, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADPLAN_CUBLASLT", "/no/such/library.so")
    monkeypatch.setenv("PATH", f"{BUILD_DIR / 'bin'}:{os.environ['PATH']}")
    session = SimpleNamespace(device="cpu", folder=tmp_path, is_rehearsal=True)
    figures = saved_plans.cublaslt_runs(session, "bf16")
    assert (figures["by_cublaslt"], figures["failed"]) == (0, "cublaslt never ran")


def test_a_failure_is_reported_and_the_rest_goes_on(tmp_path):
    done, records = rehearse(tmp_path, "sanitize", GRADPLAN_SIMULATOR_MEMORY="100")
    assert done.returncode == 1
    assert "too little GPU memory" in records["sanitizer", "mlp default synccheck"]["failed"]


def test_a_command_stops_in_time_and_keeps_what_earlier_ones_found(tmp_path):
    (tmp_path / "first.jsonl").write_text('{"check": "earlier", "name": "", "failed": "then"}\n')
    done, records = rehearse(tmp_path, "--minutes", "0")
    assert done.returncode == 1
    assert "cut short" in records["part", "first"]["failed"]
    assert ("earlier", "") in records
    assert "earlier" not in done.stdout
