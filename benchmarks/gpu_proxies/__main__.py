"""Proxies for a step's speed on an H100, from its plan and the SASS of its main kernels. Needs no GPU.

Bytes and launches are exact. The time is a model that no GPU has checked. A figure past its limit is in bold,
and makes the exit status 1.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.cuda_plans import write_ptx
from benchmarks.examples import BUILD, output_of

from .cases import ARCH, CASES, Case, compile_case
from .model import Launch, main_kernels
from .sass import assemble

# A map is narrow if its accesses have fewer bytes than this on average.
WIDE_BYTES = 12
COLUMNS = (
    "Modelled ms",
    "Moved, GB",
    "Launches",
    "Instructions for each `mma`",
    "L2 bytes for each",
    "Bytes in narrow maps, %",
    "Kernels that spill",
    "More GB after libraries",
    "More launches",
    "Flops in libraries, %",
)
SHARED_LIMITS = (5, 48, 10, 0, None, None, None)


def read_launches(plan: Path, precision: str) -> tuple[list[Launch], list[str]]:
    """Also gives the main kernels that spill."""
    (entry,) = json.loads(output_of(BUILD / "bin/gradplan", "inspect", "--json", plan))["entries"].values()
    launches = [Launch.reported(each, precision) for each in entry["launches"]]
    loops, spilling = assemble(write_ptx(plan), ARCH, main_kernels(launches))
    for launch in launches:
        launch.loops = None if launch.is_library else loops.get(launch.name)
    return launches, spilling


def proxies(launches: list[Launch], spilling: list[str]) -> list[float]:
    """In the order of COLUMNS."""
    mmas = instructions = copied = mapped = narrow = 0.0
    for launch in launches:
        if (loops := launch.loops) is None:
            continue
        if loops.mmas > 0:
            mmas += launch.runs * launch.mmas
            instructions += launch.runs * launch.mmas * loops.instructions / loops.mmas
            copied += launch.runs * launch.mmas * loops.copied_bytes / loops.mmas
        else:
            mapped += launch.runs * launch.moved_bytes
            if sum(loops.access_bytes) < WIDE_BYTES * len(loops.access_bytes):
                narrow += launch.runs * launch.moved_bytes
    return [
        1e3 * sum(each.runs * each.seconds() for each in launches),
        sum(each.runs * each.moved_bytes for each in launches) / 1e9,
        sum(each.runs for each in launches),
        instructions / max(mmas, 1),
        copied / max(mmas, 1),
        100 * narrow / max(mapped, 1),
        len(spilling),
        sum(x.runs * x.passed_bytes for x in launches if x.is_finished) / 1e9,
        sum(x.runs for x in launches if x.is_finished),
        100
        * sum(x.runs * x.flops for x in launches if x.is_library)
        / sum(x.runs * x.flops for x in launches),
    ]


def print_row(name: str, case: Case) -> bool:
    """Gives whether the case meets its limits."""
    with tempfile.TemporaryDirectory() as folder:
        values = proxies(*read_launches(compile_case(case, Path(folder)), case.precision))
    limits = [case.milliseconds, case.gigabytes, case.launches]
    limits += [None if case.launches is None else each for each in SHARED_LIMITS]
    misses = [limit is not None and value > limit for value, limit in zip(values, limits, strict=True)]
    cells = [
        ("**{:g}**" if is_miss else "{:g}").format(round(value, 1)) + ("" if limit is None else f" / {limit}")
        for value, limit, is_miss in zip(values, limits, misses, strict=True)
    ]
    print(f"| `{name}`, {case.precision} | {' | '.join(cells)} |", flush=True)
    return not any(misses)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark gpu_proxies", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), help=f"default: {' '.join(CASES)}")
    names = parser.parse_args().names
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    print(f"\n| Figure / limit | {' | '.join(COLUMNS)} |\n" + "| --- " * (len(COLUMNS) + 1) + "|")
    results = [print_row(name, CASES[name]) for name in names]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
