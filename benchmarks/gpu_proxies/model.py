"""A hopeful model of a launch's time on an H100 SXM. No GPU has checked its form or its constants.

A launch takes the time of its busiest unit, and a share of the next one's. Latency, bank conflicts and the
overlap of streams are left out.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from .sass import WARP_THREADS, HotLoops

MULTIPROCESSORS, SCHEDULERS, HERTZ, L2_BYTES = 132, 4, 1.75e9, 16e6
MMA_FLOPS = {"bf16": 4096, "tf32": 2048}
# A plan's flops include the steps that a causal walk skips.
CAUSAL_SHARE = 0.53
# The main kernels are the slowest ones, down to this share of the first one's time.
MAIN_KERNELS, MAIN_SHARE = 40, 1 / 200


@dataclass(frozen=True)
class Constants:
    """Those that measured times can refit. Rates are in bytes or flops a second."""

    memory_rate: float = 2.8e12
    l2_rate: float = 5.5e12
    launch_seconds: float = 2e-6
    mma_cycles: float = 1.59
    wavefront_cycles: float = 1
    instruction_cycles: float = 1
    second_unit_share: float = 0.3
    bf16_rate: float = 650e12
    tf32_rate: float = 330e12
    f32_rate: float = 50e12
    convolution_efficiency: float = 0.7


GUESSED = Constants()


def arithmetic_of(kernel: str, precision: str) -> str:
    """That of its products, in a step that trains in this precision."""
    if precision == "default":
        return "tf32" if kernel.startswith("conv_") else "f32"
    return "bf16" if precision == "f16" else precision


@dataclass
class Launch:
    name: str
    is_library: bool
    blocks: int
    runs: float
    flops: float
    moved_bytes: int
    passed_bytes: int  # besides, if a library runs it and hands its result to a kernel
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
            launch["passed_bytes"],
            arithmetic_of(launch["name"], precision),
        )

    @property
    def mmas(self) -> float:
        return self.flops / MMA_FLOPS[self.precision]

    @property
    def is_finished(self) -> bool:
        """Whether a kernel follows the library."""
        return self.is_library and self.passed_bytes > 0

    def unit_seconds(self, model: Constants = GUESSED) -> list[float]:
        memory = self.moved_bytes / (model.memory_rate if self.moved_bytes > L2_BYTES else model.l2_rate)
        rate = getattr(model, f"{self.precision}_rate")
        rate *= model.convolution_efficiency if self.name.startswith("conv_") else 1
        loops = None if self.is_library else self.loops
        if loops is None:
            return [memory, self.flops / rate]
        # Of one cycle of one block's work, where the last wave takes as long as a full one.
        cycle = -(-self.blocks // MULTIPROCESSORS) / self.blocks / HERTZ
        issuing = loops.instructions * model.instruction_cycles / SCHEDULERS
        if loops.mmas == 0:
            turns = self.moved_bytes / sum(loops.access_bytes) / WARP_THREADS
            return [memory, self.flops / rate, turns * issuing * cycle]
        turns = self.mmas / loops.mmas
        cycles = loops.mmas * model.mma_cycles, loops.wavefronts * model.wavefront_cycles, issuing
        return [memory, turns * loops.copied_bytes / model.l2_rate, *(turns * x * cycle for x in cycles)]

    def seconds(self, model: Constants = GUESSED) -> float:
        """Of one run."""
        *_, second, first = sorted(self.unit_seconds(model))
        if not self.is_library:
            return first + model.second_unit_share * second + model.launch_seconds
        finishing = self.passed_bytes / model.memory_rate + model.launch_seconds
        return first + model.launch_seconds + (finishing if self.is_finished else 0)


def main_kernels(launches: list[Launch]) -> list[str]:
    seconds: Counter[str] = Counter()
    for launch in launches:
        if not launch.is_library:
            seconds[launch.name] += launch.runs * max(launch.unit_seconds())  # type: ignore[assignment]
    slowest = seconds.most_common(MAIN_KERNELS)
    return [name for name, time in slowest if time > MAIN_SHARE * slowest[0][1]]
