"""Draws docs/plan-page.png: the page of `gradplan inspect --html` for the benchmarks' U-Net under a budget.

.venv/bin/python -m tools.draw_plan_page
"""

import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.examples import BUILD
from benchmarks.workloads import load

import gradplan

PICTURE = Path(__file__).resolve().parents[1] / "docs/plan-page.png"


def write_page(page: Path) -> None:
    unet, plan = load("unet_masked", "full"), page.with_name("unet.gplan")
    optimizer = unet.optimizer(unet.module.parameters())
    step = gradplan.compile(
        unet.module, unet.inputs, optimizer=optimizer, memory_budget="4.5GiB", arch="x86-64-v3", max_threads=2
    )
    step.save(plan)
    subprocess.run(
        [BUILD / "bin/gradplan", "inspect", plan, "--html", page], stdout=subprocess.DEVNULL, check=True
    )


def photograph(page: Path) -> None:
    command = [
        "chromium",
        "--headless",
        "--no-sandbox",  # It refuses to run as root otherwise.
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--hide-scrollbars",
        "--window-size=1400,730",
        f"--user-data-dir={page.with_name('profile')}",
        f"--screenshot={PICTURE}",
        page.as_uri(),
    ]
    no_bus = dict.fromkeys(("DBUS_SYSTEM_BUS_ADDRESS", "DBUS_SESSION_BUS_ADDRESS"), "disabled:")
    subprocess.run(command, env=os.environ | no_bus, capture_output=True, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_page(page := Path(folder, "plan.html"))
        photograph(page)
