"""Times PyTorch eager in a process of its own, whose environment can limit its instruction set.

It reads the name of a race from each line of standard input, and answers with the seconds of one step.
"""

import sys
import time
from collections.abc import Callable

import torch
from torch import nn

from .eager_models import Classifier, PenalizedClassifier

BATCH = 64
SIDE = 1024
SECONDS = 1.0


def training_step(model: nn.Module, layout: torch.memory_format) -> Callable[[], object]:
    model.to(memory_format=layout)  # type: ignore[call-overload]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    images = torch.randint(256, (BATCH, 28, 28), dtype=torch.uint8)
    labels = torch.randint(10, (BATCH,))

    def step() -> float:
        optimizer.zero_grad()
        loss = model((images / 255.0).unsqueeze(1).contiguous(memory_format=layout), labels)
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def product_step() -> Callable[[], object]:
    a, b, c = (torch.randn(SIDE, SIDE) for _ in range(3))
    return lambda: torch.mm(a, b, out=c)


def seconds_per_call(step: Callable[[], object]) -> float:
    step()
    calls = 0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        step()
        calls += 1
    return elapsed / calls


def main() -> None:
    torch.set_num_threads(int(sys.argv[1]))
    layouts = (torch.contiguous_format, torch.channels_last)
    races = {
        "fashion_mnist": [training_step(Classifier(), layout) for layout in layouts],
        "gradient_penalty": [training_step(PenalizedClassifier(), layout) for layout in layouts],
        "product": [product_step()],
    }
    print(torch.__version__, flush=True)
    for line in sys.stdin:
        print(min(seconds_per_call(step) for step in races[line.strip()]), flush=True)


if __name__ == "__main__":
    main()
