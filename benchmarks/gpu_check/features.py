"""Ways of using PyTorch that behave differently on a real GPU, each against eager."""

import copy
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

import gradplan
from benchmarks import precisions
from benchmarks.workloads import load
from benchmarks.workloads.common import without_kinks

from . import accuracy
from .session import Figures, Session, failure_of

STEPS = 4  # the first is queued launch by launch, the second makes the graph, and the others replay it
_MORE_THAN_A_KERNEL_TAKES = 600

assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)
StepMaker = Callable[[nn.Module, Optimizer], Callable[..., Tensor]]


def classifier(device: str | torch.device) -> tuple[nn.Module, list[Tensor]]:
    workload = load("mlp", "tiny")
    return workload.module.to(device), [x.to(device) for x in workload.inputs]


def plain_step(module: nn.Module, optimizer: Optimizer, precision: str = "default") -> Callable[..., Tensor]:
    return precisions.training_step(module, optimizer, precision, next(module.parameters()).device)


def follow_eager(
    module: nn.Module,
    batches: Sequence[Sequence[Tensor]],
    make_step: StepMaker,
    make_optimizer: Callable[..., Optimizer] = partial(torch.optim.SGD, lr=0.1, momentum=0.9),  # noqa: B008
    check: Callable[..., None] = assert_close,
) -> Figures:
    twin = copy.deepcopy(module)
    optimizer = make_optimizer(module.parameters())
    eager = make_step(twin, make_optimizer(twin.parameters()))
    step = gradplan.compile_function(
        make_step(module, optimizer), tuple(batches[0]), modules=module, optimizers=optimizer, target="cuda"
    )
    for batch in batches:
        check(step(*batch), eager(*batch))
        check(module.state_dict(), twin.state_dict())
    return {}


def _autograd_backward(session: Session) -> Figures:
    def make_step(module: nn.Module, optimizer: Optimizer) -> Callable[..., Tensor]:
        def step(*inputs: Tensor) -> Tensor:
            optimizer.zero_grad()
            loss: Tensor = module(*inputs)
            torch.autograd.backward([loss])
            nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        return step

    module, inputs = classifier(session.device)
    return follow_eager(module, [inputs] * STEPS, make_step)


def _fused_optimizer(session: Session) -> Figures:
    module, inputs = classifier(session.device)
    return follow_eager(module, [inputs] * STEPS, plain_step, partial(torch.optim.AdamW, fused=True))


def _overflow_is_skipped(session: Session) -> Figures:
    """A GradScaler leaves out the steps whose gradients overflow, launch by launch and in the graph."""
    module, (x, labels) = classifier(session.device)
    batches = [(x * gain, labels) for gain in (1e3, 1, 1, 1e3, 1)]
    check = partial(torch.testing.assert_close, rtol=2e-2, atol=2e-3)
    return follow_eager(module, batches, partial(plain_step, precision="f16"), check=check)


def _channels_last(session: Session) -> Figures:
    workload = load("resnet18", "tiny")
    module = workload.module.to(session.device).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    images, labels = (x.to(session.device) for x in workload.inputs)
    with without_kinks():
        return accuracy.compare(module, [images.contiguous(memory_format=torch.channels_last), labels], "f32")


def _wide_cat(session: Session) -> Figures:
    def join(*parts: Tensor) -> Tensor:
        return torch.cat(parts)

    parts = [torch.randn(3, device=session.device) for _ in range(_MORE_THAN_A_KERNEL_TAKES)]
    step = gradplan.compile_function(join, parts, target="cuda")
    for _ in range(2):
        assert_close(step(*parts), join(*parts))
    return {}


def _dropout(session: Session) -> Figures:
    ones = torch.ones(4096, device=session.device)
    step = gradplan.compile_function(lambda x: F.dropout(x, 0.25), ones, target="cuda")
    generator: Any = torch if session.is_rehearsal else torch.cuda
    cpu_state = torch.get_rng_state()
    generator.manual_seed(1)
    first, state, second = step(ones), generator.get_rng_state(), step(ones)
    assert abs((first == 0).float().mean().item() - 0.25) < 0.04, "it drops another share than a quarter"
    assert not torch.equal(first, second), "two calls drop the same elements"
    generator.set_rng_state(state)
    assert torch.equal(step(ones), second), "set_rng_state does not bring a draw back"
    generator.manual_seed(1)
    assert torch.equal(step(ones), first), "manual_seed does not bring a draw back"
    assert session.is_rehearsal or torch.equal(torch.get_rng_state(), cpu_state), (
        "the CPU's generator has moved"
    )
    return {}


def _jit_with_reads(session: Session) -> Figures:
    """The step moves its batch, branches on the loss, and once goes on in eager."""

    def make_step(module: nn.Module, wrap: Callable[[Any], Any]) -> Any:
        optimizer = torch.optim.Adam(module.parameters(), 1e-2, eps=1e-3)

        def step(x: Tensor, labels: Tensor, limit: float, is_odd: bool) -> Any:
            x, labels = x.to(session.device, non_blocking=True), labels.to(session.device)
            loss = module(x, labels)
            if is_odd:
                loss = loss + x.clone().data_ptr() * 0
            optimizer.zero_grad()
            (loss if loss.item() > limit else 2 * loss).backward()
            optimizer.step()
            return loss.item(), float(f"{loss:.6f}"), x.mean(1).cpu().numpy().tolist()

        return wrap(step)

    module, inputs = classifier(session.device)[0], classifier("cpu")[1]
    inputs = inputs if session.is_rehearsal else [each.pin_memory() for each in inputs]
    twin = copy.deepcopy(module)
    step, eager = make_step(module, gradplan.jit(target="cuda")), make_step(twin, lambda step: step)
    for case in [(0.0, False)] * STEPS + [(1e9, False)] * STEPS + [(0.0, True), (0.0, False)]:
        assert_close(step(*inputs, *case), eager(*inputs, *case))
        assert_close(module.state_dict(), twin.state_dict())
    report = gradplan.explain(step)
    assert report.eager_calls == 2, f"only a new path and the address should run in eager: {report}"
    return {"plans": len(report.plans)}


def _jit_module(session: Session) -> Figures:
    """Two calls wait for one backward pass, and the second has an operator that PyTorch runs at a pause."""

    def losses_of(module: nn.Module, lacking: Callable[[Tensor], Tensor]) -> list[Tensor]:
        optimizer, losses = torch.optim.SGD(module.parameters(), 0.1), []
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = module(x, labels) + module(2 * x, labels) + lacking(next(module.parameters()))
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return losses

    def lacking(weight: Tensor) -> Tensor:
        return torch.linalg.matrix_exp(weight.flatten()[:16].view(4, 4).tanh()).mean()

    module, (x, labels) = classifier(session.device)
    twin, jit = copy.deepcopy(module), gradplan.jit(target="cuda")
    assert_close(losses_of(jit(module), compiled := jit(lacking)), losses_of(twin, lacking))
    assert_close(module.state_dict(), twin.state_dict())
    assert not gradplan.explain(module).eager_calls + gradplan.explain(compiled).eager_calls
    return {}


def _lightning(session: Session) -> Figures:
    if importlib.util.find_spec("lightning") is None:
        return {"skipped": "Lightning is not installed"}
    from lightning.fabric.plugins.environments.lightning import LightningEnvironment
    from lightning.pytorch import LightningModule, Trainer

    from gradplan.lightning import CompileSteps

    class Learner(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network, _ = classifier("cpu")

        def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
            loss: Tensor = self.network(*batch)
            self.log("loss", loss, on_epoch=True)
            return loss

        def configure_optimizers(self) -> Optimizer:
            return torch.optim.SGD(self.parameters(), 0.1, 0.9)

    def fit(*callbacks: Any) -> dict[str, Tensor]:
        learner = Learner()
        Trainer(
            accelerator=session.device,
            devices=1,
            callbacks=list(callbacks),
            plugins=LightningEnvironment(),  # or it would start MPI, where mpi4py is installed
            max_epochs=STEPS,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(learner, DataLoader(TensorDataset(*classifier("cpu")[1]), batch_size=3))
        return learner.state_dict()

    assert_close(fit(CompileSteps(target="cuda")), fit())
    return {}


FEATURES: dict[str, Callable[[Session], Figures]] = {
    "autograd_backward": _autograd_backward,
    "fused_optimizer": _fused_optimizer,
    "overflow_is_skipped": _overflow_is_skipped,
    "channels_last": _channels_last,
    "wide_cat": _wide_cat,
    "dropout": _dropout,
    "jit_with_reads": _jit_with_reads,
    "jit_module": _jit_module,
    "lightning": _lightning,
}


def works(session: Session, feature: str) -> Figures:
    torch.manual_seed(0)
    return FEATURES[feature](session)


def autocast_types(session: Session, precision: str) -> Figures:
    """Of operators that autocast does not list, but whose parts it does, and a few that it lists."""
    torch.manual_seed(0)
    layers = nn.ModuleDict(
        {"conv": nn.Conv2d(8, 8, 3, padding="same"), "lstm": nn.LSTM(8, 8), "gru": nn.GRU(8, 8)}
    ).to(session.device)
    wide = torch.randn(2, 8, 8, 8, device=session.device)
    narrow, labels = wide.to(precisions.NARROW_TYPES[precision]), torch.arange(8, device=session.device)
    operators: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "cross_entropy": lambda _, x: F.cross_entropy(x[0, 0], labels),
        "square": lambda _, x: x.square().mean(),
        "interpolate": lambda _, x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        "pairwise_distance": lambda _, x: F.pairwise_distance(x[0, 0], x[0, 1]),
        "layer_norm": lambda _, x: F.layer_norm(x, [8]),
        "softmax": lambda _, x: x.softmax(-1),
        "inner": lambda w, x: torch.inner(w[0, 0], x[0, 0]),
        "attention": lambda w, _: F.scaled_dot_product_attention(w, w, w),
        "conv_same": lambda w, _: layers["conv"](w),
        "lstm": lambda w, _: layers["lstm"](w[0])[0],
        "gru": lambda w, _: layers["gru"](w[0])[0],
    }

    def apply(operator: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        with torch.no_grad(), precisions.autocast(precision, inputs[0].device):
            return operator(*inputs)

    differences, refused_by_eager = {}, []
    for name, operator in operators.items():
        function = partial(apply, operator)
        try:
            expected = function(wide, narrow)
        except RuntimeError:
            refused_by_eager.append(name)
            continue
        try:
            step = gradplan.compile_function(function, (wide, narrow), modules=layers, target="cuda")
            torch.testing.assert_close(step(wide, narrow), expected, rtol=5e-2, atol=5e-2)
        except Exception as error:
            differences[name] = failure_of(error)["failed"]
    failed = "; ".join(f"{name}: {why}" for name, why in differences.items()) or None
    return {
        "compared": len(operators) - len(refused_by_eager),
        "refused_by_eager": refused_by_eager,
        "failed": failed,
    }
