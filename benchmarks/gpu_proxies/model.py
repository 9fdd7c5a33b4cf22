"""A hopeful model of a launch's time on an H100 SXM. No GPU has checked its form or its constants.

A launch takes the time of its busiest unit, and a share of the next one's. Latency, bank conflicts and the
overlap of streams are left out.
"""

from dataclasses import dataclass
from typing import Any

from .sass import WARP_THREADS, HotLoops

MULTIPROCESSORS, SCHEDULERS, HERTZ = 132, 4, 1.75e9
MEMORY_RATE, L2_RATE, L2_BYTES = 2.8e12, 5.5e12, 16e6
LAUNCH_SECONDS, MMA_CYCLES, SECOND_UNIT_SHARE = 2e-6, 1.59, 0.3
LIBRARY_RATE = {"bf16": 650e12, "tf32": 330e12}
MMA_FLOPS = {"bf16": 4096, "tf32": 2048}
CONVOLUTION_EFFICIENCY = 0.7
# A plan's flops include the steps that a causal walk skips.
CAUSAL_SHARE = 0.53


@dataclass
class Launch:
    name: str
    is_library: bool
    blocks: int
    runs: float
    flops: float
    moved_bytes: int
    precision: str
    loops: HotLoops | None = None  # known for the main kernels only

    @staticmethod
    def reported(launch: dict[str, Any], precision: str) -> "Launch":
        return Launch(
            launch["name"],
            launch["kind"] == "library",
            launch["tiles"],
            launch["runs"],
            launch["flops"] * (CAUSAL_SHARE if "attention" in launch["name"] else 1),
            launch["moved_bytes"],
            precision,
        )

    @property
    def mmas(self) -> float:
        return self.flops / MMA_FLOPS[self.precision]

    def unit_seconds(self) -> list[float]:
        memory = self.moved_bytes / (MEMORY_RATE if self.moved_bytes > L2_BYTES else L2_RATE)
        rate = LIBRARY_RATE[self.precision] * (CONVOLUTION_EFFICIENCY if "conv" in self.name else 1)
        loops = self.loops
        if loops is None:
            return [memory, self.flops / rate]
        # Of one cycle of one block's work, where the last wave takes as long as a full one.
        cycle = -(-self.blocks // MULTIPROCESSORS) / self.blocks / HERTZ
        if loops.mmas == 0:
            turns = self.moved_bytes / sum(loops.access_bytes) / WARP_THREADS
            return [memory, self.flops / rate, turns * loops.instructions / SCHEDULERS * cycle]
        turns = self.mmas / loops.mmas
        cycles = loops.mmas * MMA_CYCLES, loops.wavefronts, loops.instructions / SCHEDULERS
        return [memory, turns * loops.copied_bytes / L2_RATE, *(turns * each * cycle for each in cycles)]

    def seconds(self) -> float:
        """Of all its runs in a step."""
        *_, second, first = sorted(self.unit_seconds())
        return self.runs * (first + (0 if self.is_library else SECOND_UNIT_SHARE * second) + LAUNCH_SECONDS)
