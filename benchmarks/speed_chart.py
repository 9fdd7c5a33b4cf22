"""Draws the race of peers.py."""

from pathlib import Path
from typing import Any

LABELS = {"eager": "PyTorch eager", "inductor": "Inductor", "jax": "JAX", "gradplan": "gradplan"}
COLOURS = {"eager": "#b0b7bf", "inductor": "#e0a458", "jax": "#7aa6c2", "gradplan": "#1f7a4d"}


def draw(table: dict[str, dict[str, dict[str, Any]]], path: Path) -> None:
    """Each system's speed, as a multiple of that of the workload's fastest peer."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(10, 3.6), layout="constrained")
    width = 0.8 / len(LABELS)
    for place, results in enumerate(table.values()):
        times: dict[str, float] = {}
        for system, result in results.items():
            if "step_ms" in result and system != "frozen":
                own = system.removesuffix("-nhwc")
                times[own] = min(result["step_ms"], times.get(own, result["step_ms"]))
        best = min(time for system, time in times.items() if system != "gradplan")
        for offset, system in enumerate(LABELS):
            x = place + (offset + 0.5) * width - 0.4
            bars = axes.bar(x, best / times[system] if system in times else 0, width, color=COLOURS[system])
            bars.set_label(LABELS[system] if place == 0 else "_")
            if system == "gradplan" and system in times:
                axes.bar_label(bars, fmt="%.1f")
    axes.set_xticks(range(len(table)), [name.replace("_", "\n") for name in table])
    axes.set_ylabel("Speed, over the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(LABELS))
    figure.savefig(path, dpi=90)
