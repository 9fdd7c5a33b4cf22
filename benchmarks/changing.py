"""Race jit and torch.compile(dynamic=True) against eager, on steps whose shapes change with every batch.

All take each batch in turn, from empty caches. The whole run counts all compiling. Its last third is the
steady state, though most of those sizes are still new.
"""

import argparse
import copy
import os
import random
import tempfile
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import gradplan
from benchmarks.workloads.changing import STREAMS

Step = Callable[..., Tensor]
REST_SECONDS = 0.02  # lets the last system's threads stop spinning


def step_of(net: nn.Module, loss: Step) -> Step:
    net = copy.deepcopy(net)
    optimizer = torch.optim.SGD(net.parameters(), 1e-3, momentum=0.9, fused=True)

    def step(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        value = loss(net, *batch)
        value.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        return value.detach()

    return step


def race(name: str, steps: int) -> str:
    random.seed(0)
    torch.manual_seed(0)
    net, loss, draw = STREAMS[name]()
    ours = gradplan.jit(step_of(net, loss))
    systems = [step_of(net, loss), ours, step_of(net, torch.compile(loss, dynamic=True))]
    losses, seconds = torch.empty(2, steps, len(systems), dtype=torch.float64)
    for number in range(steps):
        batch = draw()
        for place, step in enumerate(systems):
            time.sleep(REST_SECONDS)
            start = time.perf_counter()
            losses[number, place] = float(step(*batch))
            seconds[number, place] = time.perf_counter() - start
    torch.testing.assert_close(
        losses[:, 1], losses[:, 0], rtol=0, atol=2e-3 * float(losses[:, 0].abs().max())
    )
    steady, whole = seconds[-steps // 3 :].mean(0), seconds.sum(0)
    leads = [f"{times[0] / times[place]:.2f}" for place in (1, 2) for times in (steady, whole)]
    return " | ".join(
        [f"| `{name}`", f"{1e3 * steady[0]:.0f}", *leads, f"{len(gradplan.explain(ours).plans)} |"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(STREAMS)}; by default all")
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()
    print(
        "| Stream | Eager, ms | `jit`, steady | Whole run | `torch.compile`, steady | Whole run | Our plans |"
    )
    print("| --- |" + " ---: |" * 6)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRADPLAN_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for name in arguments.names or STREAMS:
            print(race(name, arguments.steps), flush=True)


if __name__ == "__main__":
    main()
