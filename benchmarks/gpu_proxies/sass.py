"""Counts in the machine code that ptxas makes of a plan's kernels."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cuda_plans import cuda_tool, run_ptxas
from benchmarks.examples import output_of

WARP_THREADS = 32
_BYTES_BY_SUFFIX = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


@dataclass(frozen=True)
class HotLoops:
    """One turn of each innermost loop that multiplies, or else of each that touches global memory."""

    instructions: int
    mmas: int
    wavefronts: float  # passes through shared memory
    copied_bytes: int  # by a warp, from L2 to shared memory
    access_bytes: list[int]  # of each load and store of global memory, for one thread


def _widths(instructions: Iterable[str], opcodes: set[str]) -> list[int]:
    widths = []
    for instruction in instructions:
        opcode, *suffixes = re.sub(r"^@\S+\s+", "", instruction).split()[0].split(".")
        if opcode in opcodes:
            widths.append(next((_BYTES_BY_SUFFIX[each] for each in suffixes if each in _BYTES_BY_SUFFIX), 4))
    return widths


def hot_loops(sass: str) -> HotLoops:
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,6})\*/\s+(.*?);", sass)}
    wanted = re.compile("HMMA" if "HMMA" in sass else "LDG|STG")
    loops = {}
    for end, text in code.items():
        if jump := re.search(r"BRA.*0x(\w+)", text):
            start = int(jump[1], 16)
            body = [each for at, each in code.items() if start <= at <= end]
            if any(map(wanted.search, body)):
                loops[start, end] = body
    hot = [
        instruction
        for (start, end), body in loops.items()
        if sum(start <= first and last <= end for first, last in loops) == 1
        for instruction in body
    ] or list(code.values())
    shared = _widths(hot, {"LDS", "STS", "LDGSTS"})
    return HotLoops(
        instructions=len(hot),
        mmas=sum("HMMA" in each for each in hot),
        wavefronts=4 * sum("LDSM" in each for each in hot) + sum(max(width / 4, 1) for width in shared),
        copied_bytes=WARP_THREADS * sum(_widths(hot, {"LDGSTS"})),
        access_bytes=_widths(hot, {"LDG", "STG"}) or [4],
    )


def assemble(ptx: Path, arch: str, kernels: list[str]) -> tuple[dict[str, HotLoops], list[str]]:
    """Gives the kernels' loops, and those kernels that spill registers."""
    cubin = ptx.with_suffix(".cubin")
    spilling = run_ptxas(ptx, arch, cubin, kernels)
    program = cuda_tool("cuobjdump") or sys.exit("this needs cuobjdump, from the CUDA toolkit or from Triton")
    _, *parts = re.split(r"Function : (\w+)", output_of(program, "-sass", cubin))
    return dict(zip(parts[::2], map(hot_loops, parts[1::2]), strict=True)), spilling
