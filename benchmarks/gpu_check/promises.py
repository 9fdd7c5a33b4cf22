"""What the runtime promises, which only a real driver and PyTorch's real streams can confirm."""

import copy
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import gradplan
from benchmarks.workloads import load

from .session import Figures, Session

_STEPS = 5
_STALL_CYCLES = 10**9


def _trainer(session: Session, name: str, streams: int = 4) -> tuple[gradplan.Step, nn.Module, list[Tensor]]:
    workload = load(name, "tiny")
    module, inputs = workload.module.to(session.device), [x.to(session.device) for x in workload.inputs]
    optimizer = workload.optimizer(module.parameters())
    step = gradplan.compile(module, inputs, optimizer=optimizer, target="cuda", streams=streams)
    return step, module, inputs


def _are_equal(a: nn.Module, b: nn.Module) -> bool:
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


def same_bits(session: Session, name: str) -> Figures:
    """On four streams as on one. Moving a parameter makes the second run capture its graph again."""
    (one, first, inputs), (four, second, _) = _trainer(session, name, 1), _trainer(session, name, 4)
    for number in range(_STEPS):
        if number == 2:
            parameter = next(second.parameters())
            parameter.data = parameter.data.clone()
        one(*inputs)
        four(*inputs)
    return {"failed": None if _are_equal(first, second) else "the states differ"}


def _bad_label(session: Session) -> str | None:
    step, module, (x, labels) = _trainer(session, "mlp")
    for _ in range(_STEPS):
        before = copy.deepcopy(module)
        try:
            step(x, labels + 1000)
        except gradplan.DataError:
            if not _are_equal(before, module):
                return "a failed call changed the state"
        else:
            return "a bad label was not reported"
        step(x, labels)
    return None


def _stream_order(session: Session) -> str | None:
    """Each call's input is written late, on another stream each time."""
    (plain, first, (x, labels)), (step, second, _) = _trainer(session, "mlp"), _trainer(session, "mlp")
    expected = [plain(x + number, labels).item() for number in range(_STEPS)]
    losses = []
    for number in range(_STEPS):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(_STALL_CYCLES // 10)
            losses.append(step(x + number, labels).clone())
    torch.cuda.synchronize()
    return (
        None if [loss.item() for loss in losses] == expected and _are_equal(first, second) else "other bits"
    )


def _no_wait(session: Session) -> str | None:
    """A step with no checks has no commit point to wait for."""
    step, _, inputs = _trainer(session, "wgan_gp")
    for _ in range(_STEPS):
        step(*inputs).item()
    torch.cuda._sleep(_STALL_CYCLES)
    start = time.perf_counter()
    step(*inputs)
    seconds, has_ended = time.perf_counter() - start, torch.cuda.current_stream().query()
    return f"the call took {seconds:.2f} s, and waited for the GPU" if has_ended else None


def _read_leaves_work(session: Session) -> str | None:
    """The loss is read after the update, but the call must return before the GPU has got that far."""
    weights = [torch.randn(4096, 4096, device=session.device, requires_grad=True) for _ in range(8)]
    optimizer, x = torch.optim.SGD(weights, 1e-3), torch.randn(4096, 4096, device=session.device)

    @gradplan.jit
    def step() -> float:
        hidden = x
        for weight in weights:
            hidden = (hidden @ weight / 64).tanh()
        loss = hidden.square().mean()
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.item()

    for _ in range(_STEPS):
        step()
    return "the read waited for the backward pass" if torch.cuda.current_stream().query() else None


PROMISES: dict[str, Callable[[Session], str | None]] = {"bad_label": _bad_label}
PROMISES_ABOUT_PYTORCHS_STREAMS = {
    "stream_order": _stream_order,
    "no_wait": _no_wait,
    "read_leaves_work": _read_leaves_work,
}


def keeps(session: Session, promise: str) -> Figures:
    return {"failed": (PROMISES | PROMISES_ABOUT_PYTORCHS_STREAMS)[promise](session)}
