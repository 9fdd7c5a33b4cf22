"""Fits the constants of the model of a GPU to the times that `tools/gpu-check kernels` has measured.

It prints them, and how well the model predicts before and after. A constant that no time depends on stays.
"""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from .model import GUESSED, Constants, Launch
from .sass import HotLoops

_CLOSE = 1.25
_FIRST_FACTOR, _LAST_FACTOR = 2, 1.001


class Measurement(NamedTuple):
    launch: Launch
    seconds: float

    def record(self) -> dict[str, Any]:
        """As JSON can hold it."""
        return {"us": 1e6 * self.seconds, "model_us": 1e6 * self.launch.seconds()} | asdict(self.launch)

    @staticmethod
    def recorded(record: dict[str, Any]) -> "Measurement":
        fields = {key: value for key, value in record.items() if key not in ("us", "model_us")}
        fields["loops"] = HotLoops(**record["loops"]) if record["loops"] else None
        return Measurement(Launch(**fields), record["us"] / 1e6)

    def error(self, model: Constants) -> float:
        return math.log(self.launch.seconds(model) / self.seconds)


def read(path: Path) -> list[Measurement]:
    records = map(json.loads, path.read_text().splitlines())
    return [Measurement.recorded(each) for record in records for each in record.get("measurements", ())]


def refit(measurements: Sequence[Measurement]) -> Constants:
    """Lowers the squared errors of the times' logarithms, by ever smaller changes of one constant."""

    def loss(model: Constants) -> float:
        return sum(each.error(model) ** 2 for each in measurements)

    model, least, factor = GUESSED, loss(GUESSED), float(_FIRST_FACTOR)
    while factor > _LAST_FACTOR:
        nearby = [
            replace(model, **{name: value * change})
            for name, value in asdict(model).items()
            for change in (factor, 1 / factor)
        ]
        best = min(nearby, key=loss)
        if loss(best) < least * (1 - 1e-6):
            model, least = best, loss(best)
        else:
            factor = math.sqrt(factor)
    return model


def close_share(measurements: Sequence[Measurement], model: Constants) -> float:
    """Of the measured time, that in launches which the model predicts to 25%."""
    close = [each for each in measurements if abs(each.error(model)) <= math.log(_CLOSE)]
    return sum(x.launch.runs * x.seconds for x in close) / sum(
        x.launch.runs * x.seconds for x in measurements
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/gpu-check refit", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=Path("build-gpu/results/kernels.jsonl"))
    path = parser.parse_args().results
    if not path.is_file() or not (measurements := read(path)):
        sys.exit(f"gpu-check: {path} has no measured times. Run: tools/gpu-check kernels")
    fitted = refit(measurements)
    print("| Constant | Guessed | Fitted |\n| --- | --- | --- |")
    for name, value in asdict(fitted).items():
        print(f"| `{name}` | {getattr(GUESSED, name):.3g} | {value:.3g} |")
    before, after = (close_share(measurements, each) for each in (GUESSED, fitted))
    print(f"| Time that is predicted to 25%, of {len(measurements)} launches | {before:.0%} | {after:.0%} |")


if __name__ == "__main__":
    main()
