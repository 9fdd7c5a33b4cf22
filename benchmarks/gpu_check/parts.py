"""The parts of the check."""

import argparse
import os
import sys
from itertools import product

import torch

from benchmarks import scaling
from benchmarks.peers import Case
from benchmarks.workloads import NAMES

from . import accuracy, fashion_mnist, features, promises, races, saved_plans, two_gpus, ways
from .results import Results
from .session import Figures, Session, each

_LAST_WORDS_SECONDS = 3  # before the part is stopped, its checks say that they have not ended


def _first(session: Session, names: list[str]) -> None:
    kept = promises.PROMISES | ({} if session.is_rehearsal else promises.PROMISES_ABOUT_PYTORCHS_STREAMS)
    on_tensor_cores = [name for name in ("resnet18", "gpt") if name in names]
    session.run(
        each("cublaslt", saved_plans.cublaslt_runs, product(["default", "tf32", "f16", "bf16"]))
        + each("cudnn", saved_plans.cudnn_runs, product(["default", "f32", "f16", "bf16"]))
        + each("cubin", saved_plans.cubin_loads, [()])
        + each("feature", features.works, product(features.FEATURES))
        + each("autocast", features.autocast_types, product(["f16", "bf16"]))
        + each(
            "accuracy",
            accuracy.against_eager,
            product(on_tensor_cores, [session.size("bench")], races.PRECISIONS),
        )
        + each("two gpus", two_gpus.second_gpu, [()])
        + each("nccl", two_gpus.replicas, product(["gloo"] if session.is_rehearsal else two_gpus.BACKENDS))
        + each("promise", promises.keeps, product(kept))
        + each("accuracy", accuracy.against_eager, product(names, ["tiny"], ["f32"]))
        + each("same bits", promises.same_bits, product(names))
    )


def _full(session: Session, cases: list[Case]) -> None:
    for wave in session.waves(cases, 1, 3):
        sized = [(name, session.size("full"), precision) for name, precision in wave]
        session.run(each("accuracy", accuracy.against_eager, sized))


def _sanitize(session: Session, cases: list[Case]) -> None:
    session.run(each("compile", saved_plans.save, [(*case, "tiny") for case in cases]))
    with_tools = [(*case, tool) for case in cases for tool in saved_plans.SANITIZERS]
    session.run(each("sanitizer", saved_plans.sanitize, with_tools))


def _ways(session: Session, cases: list[Case]) -> None:
    first, *others = ways.SITUATIONS | (ways.SIMULATED_SITUATIONS if session.is_rehearsal else {})
    for situations in ([first], others):  # the first compiles for all
        session.run(each("ways", ways.is_right, [(*case, one) for case in cases for one in situations]))


def _kernels(session: Session, cases: list[Case]) -> None:
    for wave in session.waves(cases, 1, 1):
        session.run(each("compile", saved_plans.save_for_timing, [(*x, session.size("full")) for x in wave]))
        for case in wave:  # one at a time, to have the GPU alone
            session.run(each("kernels", saved_plans.time_kernels, [case]))


def _on_more_cores(session: Session, name: str) -> Figures:
    return dict(scaling.race(name, session.size("bench")))


def _open_session(results: Results, args: argparse.Namespace, deadline: float) -> Session:
    if args.rehearse:
        name, memory = "the simulator", 2**36
        gpus = int(os.environ.setdefault("GRADPLAN_SIMULATOR_DEVICES", "2"))
    elif torch.cuda.is_available():
        name, memory = torch.cuda.get_device_name(), torch.cuda.get_device_properties(0).total_memory
        gpus = torch.cuda.device_count()
    else:
        sys.exit("gpu-check: PyTorch finds no GPU. --rehearse uses the simulator")
    results.add("machine", name, gpus=gpus, python=sys.version.split()[0], torch=torch.__version__)
    return Session(
        results, args.folder, args.data, args.rehearse, gpus, memory, deadline - _LAST_WORDS_SECONDS
    )


def run(part: str, results: Results, args: argparse.Namespace, deadline: float) -> None:
    names = list(args.workloads or NAMES)
    for name in set(names) - set(NAMES):
        sys.exit(f"gpu-check: '{name}' is not one of {', '.join(NAMES)}")
    session = _open_session(results, args, deadline)

    def cases(*defaults: str) -> list[Case]:
        return [Case(name, precision) for precision in args.precisions or defaults for name in names]

    match part:
        case "train":
            session.run(each("train", fashion_mnist.train, product(args.precisions or ["default", "f16"])))
        case "first":
            _first(session, names)
        case "race":
            rivals = ["eager", "eager-nhwc", *([] if args.rehearse else ["eager-graph"])]
            races.run(session, cases(*races.PRECISIONS), rivals, 3)
        case "peers":
            races.run(session, cases(*races.PRECISIONS), ["inductor", "jax"], 3.5)
        case "scaling":
            for name in names:  # one at a time, to have the cores alone
                session.run(each("scaling", _on_more_cores, [(name,)]))
        case "ways":
            _ways(session, cases("f32", "bf16"))
        case _:
            {"full": _full, "sanitize": _sanitize, "kernels": _kernels}[part](session, cases("default"))
