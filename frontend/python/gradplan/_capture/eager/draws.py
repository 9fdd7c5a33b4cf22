"""Eager draws that equal a plan's for the same seeds."""

import math
import threading
from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from typing_extensions import Self

from ... import _cache
from ..._native import Block, ReplicaGroup, Runner, RunnerCall
from ..base.internals import Overload, ThreadMode, portable_kernels
from ..base.seeds import COMPLEX_DRAWS, RECURRENT, default_generator, random_family, seed_count
from ..graph.nodes import DTYPE_NAMES

Arguments = Mapping[str, Any]  # every argument of an operator, under its name in the schema
NextSeed = Callable[[torch.Generator | None, torch.device], int | None]

_CPU = torch.device("cpu")
_SMALLEST_PLAN = 1024  # elements


class _Type(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    def declare(self, number: int) -> dict[str, Any]:
        return {"v": number, "dtype": DTYPE_NAMES[self.dtype], "shape": list(self.shape)}


class _DrawingPlan:
    """One random operator, compiled for the CPU. Its arguments are constants, or the types of inputs."""

    def __init__(self, operator: str, arguments: Arguments, result: _Type) -> None:
        nodes: list[dict[str, Any]] = []

        def add(op: str, args: Arguments, out: _Type) -> dict[str, int]:
            nodes.append({"op": op, "args": args, "out": [out.declare(len(nodes))]})
            return {"v": len(nodes) - 1}

        args = {
            name: add("input", {"name": name}, each) if isinstance(each, _Type) else each
            for name, each in arguments.items()
        }
        args["seeds"] = [add("input", {"name": "seed"}, _Type(torch.int64, ()))]
        value = add(operator, args, result)
        nodes.append({"op": "output", "args": {"name": "drawn", "value": value}, "out": []})
        plan = _cache.plan_for([], [{"name": "draw", "files": [], "nodes": nodes}], {"target": "cpu"})
        self._inputs = [slot["name"] for slot in plan.report()["entries"]["draw"]["inputs"]]
        self._result = result
        self._runner = Runner(plan, ReplicaGroup())
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, Tensor]) -> Tensor:
        result = torch.empty(self._result.shape, dtype=self._result.dtype, device=_CPU)
        addresses = array("Q", [*(inputs[name].data_ptr() for name in self._inputs), result.data_ptr()])
        arena = Block(self._runner.block_bytes)
        call = RunnerCall(arena.address, addresses.buffer_info()[0], None, torch.get_num_threads())
        with self._lock:
            self._runner.run(call)
        return result


@lru_cache(maxsize=256)
def _drawing_plan(operator: str, arguments: tuple[tuple[str, Any], ...], result: _Type) -> _DrawingPlan:
    return _DrawingPlan(operator, dict(arguments), result)


class _Node(NamedTuple):
    """A random node of the trace. Its tensors are row-major copies on the CPU."""

    operator: str
    arguments: Arguments

    def draw(self, seed: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        inputs = {name: each for name, each in self.arguments.items() if isinstance(each, Tensor)}
        types = {name: _Type(each.dtype, tuple(each.shape)) for name, each in inputs.items()}
        count = shape.numel()
        # An element's draw depends on its row-major position alone, so one plan serves many shapes.
        is_flat = "n" not in self.arguments and not any(each.dim() for each in inputs.values())
        planned = (max(1 << (count - 1).bit_length(), _SMALLEST_PLAN),) if is_flat else tuple(shape)
        plan = _drawing_plan(self.operator, tuple({**self.arguments, **types}.items()), _Type(dtype, planned))
        values = plan.run(inputs | {"seed": torch.tensor(seed, dtype=torch.int64, device=_CPU)})
        return values.view(-1)[:count].view(shape)


def _as_input(operand: Tensor | float) -> Tensor:
    """A number is an input too, so that a new one needs no new plan."""
    if isinstance(operand, Tensor):
        return torch.empty(operand.shape, dtype=operand.dtype, device=_CPU).copy_(operand)
    return torch.tensor(operand, dtype=torch.float64, device=_CPU)


_DISTRIBUTIONS = {
    "rand": ("aten.rand.default", ()),
    "randn": ("aten.randn.default", ()),
    "normal": ("aten.normal_functional.default", ("mean", "std")),
    "log_normal": ("aten.log_normal.default", ("mean", "std")),
    "uniform": ("aten.uniform.default", ("from", "to")),
    "exponential": ("aten.exponential.default", ("lambd",)),
    "cauchy": ("aten.cauchy.default", ("median", "sigma")),
    "geometric": ("aten.geometric.default", ("p",)),
}
"""For each family, the trace's operator that draws for all of its forms, and that one's parameters."""


def _node_for(family: str, arguments: Arguments) -> _Node | None:
    """None for a draw that no plan can make."""
    family = family.removesuffix("_like")
    if family in _DISTRIBUTIONS:
        operator, names = _DISTRIBUTIONS[family]
        return _Node(operator, {name: _as_input(arguments[name]) for name in names})
    if family == "bernoulli":
        return _Node("aten.bernoulli.p", {"p": _as_input(arguments.get("p", arguments["self"]))})
    if family == "native_dropout":
        return _Node("aten.bernoulli.p", {"p": _as_input(1 - arguments["p"])})
    if family == "rrelu_with_noise":
        minus_ones = torch.full(arguments["self"].shape, -1, dtype=arguments["self"].dtype, device=_CPU)
        bounds = {name: float(arguments[name]) for name in ("lower", "upper")}
        return _Node("aten.rrelu.default", {"self": minus_ones, "training": True} | bounds)
    if family in ("randint", "random"):
        low, high = arguments.get("low", arguments.get("from", 0)), arguments.get("high", arguments.get("to"))
        return _Node("aten.randint.low", {"low": low, "high": high}) if isinstance(high, int) else None
    if family == "randperm":
        return _Node("aten.randperm.default", {"n": arguments["n"]})
    if family == "multinomial":
        options = {name: arguments[name] for name in ("num_samples", "replacement")}
        return _Node("aten.multinomial.default", {"self": _as_input(arguments["self"])} | options)
    return None


# Eager draws


@contextmanager
def _seeded(generator: torch.Generator, seed: int) -> Iterator[None]:
    state = generator.get_state()
    try:
        generator.manual_seed(seed)
        yield
    finally:
        generator.set_state(state)


def _bind(overload: Overload, args: Any, kwargs: Arguments) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in overload._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def _device_of(arguments: Arguments) -> torch.device:
    devices = [each.device for each in arguments.values() if isinstance(each, Tensor)]
    given: torch.device | None = arguments.get("device")
    return given or next((each for each in devices if each != _CPU), _CPU)


def _is_plannable(tensor: Tensor) -> bool:
    return tensor.dtype in DTYPE_NAMES and tensor.numel() > 0


def _draw(family: str, arguments: Arguments, seed: int, run: Callable[[], Any]) -> Any:
    """PyTorch's own kernel runs first: it checks the arguments, and lays out the results."""
    node = _node_for(family, arguments)  # before an operand is overwritten
    x: Any = arguments["self"].clone() if family == "rrelu_with_noise" else arguments.get("input")
    results = run()
    result = results[0] if isinstance(results, tuple) else results
    if result.is_complex() and family in COMPLEX_DRAWS:
        result = torch.view_as_real(result)
        if node is not None and _is_plannable(result):
            scale = math.sqrt(0.5) if family.startswith("randn") else 1
            result.copy_(node.draw(seed, result.dtype, result.shape) * scale)
        return results
    if node is None or not _is_plannable(result):
        return results
    if family == "native_dropout":
        mask = results[1].copy_(node.draw(seed, torch.bool, result.shape))
        torch.mul(x, mask, out=result).mul_(1 / (1 - arguments["p"]))
    elif family == "rrelu_with_noise":
        noise = results[1] if isinstance(results, tuple) else arguments["noise"]
        noise.copy_(-node.draw(seed, result.dtype, result.shape)).masked_fill_(~(x <= 0), 1)
        torch.mul(x, noise, out=result)
    else:
        result.copy_(node.draw(seed, result.dtype, result.shape))
    return results


class _UnfusedDropout(TorchFunctionMode):
    """A GPU's fused attention and recurrent kernels drop within themselves, where no mode can see it."""

    _ATTENTION = (functional.scaled_dot_product_attention, functional.multi_head_attention_forward)
    _FUNCTIONS = frozenset((*_ATTENTION, *(getattr(torch, name) for name in RECURRENT)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._FUNCTIONS:
            # No other float among their arguments can be given by position.
            positional = next((each for each in args if isinstance(each, float)), 0)
            if kwargs.get("dropout_p", kwargs.get("dropout", positional)):
                with sdpa_kernel(SDPBackend.MATH) if func in self._ATTENTION else portable_kernels():
                    return func(*args, **kwargs)
        return func(*args, **kwargs)


class PlanDraws(ThreadMode):
    """Eager code under it draws what a plan draws from the same seeds, and advances no generator.

    Each draw calls `next_seed` with its generator, if it names one, and its device. None leaves that draw to
    PyTorch. What no plan can draw, such as a gamma variate, is PyTorch's draw from that seed.
    """

    def __init__(self, next_seed: NextSeed) -> None:
        self._next_seed = next_seed
        self._exits: list[ExitStack] = []

    def __enter__(self) -> Self:
        self._exits.append(ExitStack())
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._exits[-1].enter_context(_UnfusedDropout())
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._exits.pop().close()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        family = random_family(func)
        if family is None:
            return func(*args, **kwargs)
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), composite):
            # In inference mode, autograd has not taken it apart.
            with self:
                return func._op_dk(composite, *args, **kwargs)

        arguments = _bind(func, args, kwargs)
        generator, device = arguments.get("generator"), _device_of(arguments)
        is_primitive = "generator" in arguments or family.startswith("rand") or family == "native_dropout"
        if not is_primitive or device.type not in ("cpu", "cuda"):
            return func(*args, **kwargs)
        draws = seed_count(func, arguments) > 0
        # A kernel may advance its generator even where the result is certain.
        seed = self._next_seed(generator, device) if draws else 0
        if seed is None:
            return func(*args, **kwargs)

        def run() -> Any:
            with _seeded(generator or default_generator(device), seed):
                return func(*args, **kwargs)

        return _draw(family, arguments, seed, run) if draws else run()
