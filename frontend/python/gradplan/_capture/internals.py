"""Every private API of PyTorch that the capture uses. A new release should need changes only here."""

from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_torch: Any = torch
_C: Any = torch._C
_Key = _C.DispatchKey

aten: Any = torch.ops.aten
Overload = Any
"""One overload of an operator, such as `aten.add.Tensor`."""


# Schemas


class Parameter(NamedTuple):
    name: str
    type: str  # such as "Tensor", "Optional[number]" or "List[int]"
    default: Any
    keyword_only: bool
    written: bool


def parameters_of(op: Overload) -> list[Parameter]:
    return [
        Parameter(
            each.name,
            str(each.real_type),
            each.default_value if each.has_default_value() else None,
            each.kwarg_only,
            each.alias_info is not None and each.alias_info.is_write,
        )
        for each in op._schema.arguments
    ]


def result_types_of(op: Overload) -> list[str]:
    return [str(each.type) for each in op._schema.returns]


def keys_for(function: Any) -> list[Any]:
    """The objects under which the operator that `function` calls may reach a mode."""
    op = getattr(function, "_opoverload", None)
    return [function] if op is None else [function, op, op.overloadpacket]


# Decompositions


def composite_kernel(op: Overload) -> Callable[..., Any] | None:
    """The operator's definition in other operators, which is also what autograd differentiates."""
    key = _Key.CompositeImplicitAutograd
    name = op.name()
    if not (_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)):
        return None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with no_torch_function():
            return op._op_dk(key, *args, **kwargs)

    return kernel


@cache
def escapes_autocast(op: Overload, device: str) -> bool:
    """Whether autocast passes the operator on as it is, and stays on for the operators that it calls."""
    key = _Key.AutocastCUDA if device == "cuda" else _Key.AutocastCPU
    return composite_kernel(op) is not None and not _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def reference_kernel(op: Overload) -> Callable[..., Any] | None:
    """A formula with the operator's values, but not always its derivative."""
    from torch._decomp import decomposition_table

    kernel: Callable[..., Any] | None = getattr(op, "impl_aten", None) or decomposition_table.get(op)
    return kernel


@contextmanager
def portable_kernels() -> Iterator[None]:
    """Keeps composite operators from choosing a vendor's fused kernel."""
    before = _C._get_mkldnn_enabled(), _C._get_cudnn_enabled()
    _C._set_mkldnn_enabled(False)
    _C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        _C._set_mkldnn_enabled(before[0])
        _C._set_cudnn_enabled(before[1])


# Tensors

NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
NO_DATA = "the tensor is being captured by gradplan and holds no data"


def tensor_without_data(cls: Any, like: Tensor, device: torch.device, requires_grad: bool = False) -> Any:
    """Native code that asks for its address gets an exception with the text NO_DATA."""
    tensor = _torch.Tensor._make_wrapper_subclass(
        cls,
        like.shape,
        strides=like.stride(),
        dtype=like.dtype,
        device=device,
        requires_grad=requires_grad,
    )
    _C._set_storage_access_error_msg(tensor, NO_DATA)
    return tensor


def release_memory(tensor: Tensor, message: str) -> None:
    """From now on, whatever reads or writes its elements gets a RuntimeError with this text."""
    _C._set_storage_access_error_msg(tensor, message)


has_memory: Callable[[Tensor], bool] = _C._has_storage


def take_layout(tensor: Tensor, source: Tensor) -> None:
    """Gives one tensor without data the shape and strides of another."""
    _C.TensorBase.data.__set__(tensor, source)


def computes_its_own_way(tensor: Tensor) -> bool:
    """Whether it is of a subclass that overrides operators, or quantized."""
    return bool(tensor.is_quantized or _C._dispatch_keys(tensor).has(_Key.Python))


def has_foreign_gradient(tensor: Tensor, recorded: Container[type]) -> bool:
    """Custom functions attach their nodes even with autograd off, be they C++, TorchScript or Python."""
    node: Any = tensor.grad_fn
    if isinstance(node, _C._FunctionBase):
        return node._forward_cls not in recorded
    return node is not None and ("CppNode" in node.name() or "DifferentiableGraph" in node.name())


def is_alias(a: Tensor, b: Tensor) -> bool:
    return bool(_C._is_alias_of(a, b))


def add_to_each(tensors: list[Tensor], number: float) -> None:
    _torch._foreach_add_(tensors, number)


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_transformed(value: Any) -> bool:
    """Whether it is one of torch.func's wrappers."""
    return isinstance(value, Tensor) and bool(_C._functorch.is_functorch_wrapped_tensor(value))


def in_transform() -> bool:
    return bool(_C._are_functorch_transforms_active())


def backward_needs(node: Any) -> bool:
    """Whether the running backward pass goes on to this node, which is not a leaf's."""
    return bool(_C._will_engine_execute_node(node))


# The pytree registry


def is_pytree(kind: type) -> bool:
    return kind in _pytree.SUPPORTED_NODES


def flatten_pytree(tree: Any) -> tuple[list[Any], Any]:
    """Its children, and the context that rebuilding it needs."""
    return _pytree.SUPPORTED_NODES[type(tree)].flatten_fn(tree)


def unflatten_pytree(kind: type, children: list[Any], context: Any) -> Any:
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)


# Modules and optimizers

MODULE_TABLES = ("_modules", "_parameters", "_buffers")
GLOBAL_MODULE_HOOKS = {
    f"the global {kind.replace('_', ' ')} hooks": getattr(nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
}
STEP_WAS_CALLED = "_opt_called"  # a scheduler warns if it steps before this is set


_MACHINERY = {name for name in dir(nn.Module()) if name.startswith("_")}


def is_machinery(module: nn.Module, name: str) -> bool:
    """Whether nobody assigns this to the instance: it is nn.Module's own, or kept in one of its tables."""
    return name in _MACHINERY or any(name in vars(module)[table] for table in MODULE_TABLES)


def persistent_buffers(module: nn.Module) -> list[Tensor]:
    buffers = module.named_buffers(recurse=False)
    return [buffer for name, buffer in buffers if name not in module._non_persistent_buffers_set]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def global_step_hooks() -> list[Callable[..., Any]]:
    return [*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()]


def has_communication_hooks(wrapper: nn.Module) -> bool:
    return bool(vars(wrapper).get("_comm_hooks"))


def python_source_of(script_function: Any) -> Callable[..., Any] | None:
    return getattr(script_function, "_torchdynamo_inline", None)


def is_backward_hook(function: type) -> bool:
    return function is nn.modules._functions.BackwardHookFunction


def is_reentrant_checkpoint(function: type) -> bool:
    return function is torch.utils.checkpoint.CheckpointFunction


def has_setup_context(function: Any) -> bool:
    return bool(_torch.autograd.function._is_setup_context_defined(function.setup_context))


def apply_natively(function: type, *args: Any, **kwargs: Any) -> Any:
    return vars(_C._FunctionBase)["apply"].__get__(None, function)(*args, **kwargs)


class ScalerState:
    """What a GradScaler keeps. It reads no attribute, so that none of this selects a plan."""

    SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")
    _shared: ClassVar["WeakKeyDictionary[GradScaler, dict[str, Any]]"] = WeakKeyDictionary()

    def __init__(self, scaler: GradScaler) -> None:
        self._scaler: Any = scaler
        self._fields = vars(scaler)

    def shared(self, key: str, make: Callable[[], Any]) -> Any:
        """Something of ours that every step over this scaler has in common."""
        return self._shared.setdefault(self._scaler, {}).setdefault(key, make())

    def setting(self, key: str) -> float:
        return float(self._fields[f"_{key}"])

    def first_scale(self) -> float:
        return self.setting("init_scale")

    def _tensor(self, name: str, device: torch.device) -> Tensor:
        if self._fields[name] is None:
            with torch.inference_mode(False):
                self._scaler._lazy_init_scale_growth_tracker(device)
        tensor: Tensor = self._fields[name]
        return tensor

    def scale(self, device: torch.device) -> Tensor:
        return self._tensor("_scale", device)

    def growth_tracker(self, device: torch.device) -> Tensor:
        return self._tensor("_growth_tracker", device)

    def stages(self) -> dict[int, OptState]:
        """By the id of each optimizer whose gradients were checked since the last update."""
        states = self._fields["_per_optimizer_states"]
        return {key: state["stage"] for key, state in states.items() if state["found_inf_per_device"]}

    def found_inf(self, key: int) -> Tensor:
        flag: Tensor = next(iter(self._fields["_per_optimizer_states"][key]["found_inf_per_device"].values()))
        return flag

    def set_progress(self, progress: dict[int, tuple[OptState, Tensor]]) -> None:
        states = self._fields["_per_optimizer_states"]
        states.clear()
        for key, (stage, found_inf) in progress.items():
            states[key].update(stage=stage, found_inf_per_device={found_inf.device: found_inf})


# Places to patch, as (owner, name)

# `Function.apply` is often bound at import. If it is Python code, it still reaches its base through super().
IS_APPLY_NATIVE = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
FUNCTION_APPLY = (
    torch.autograd.Function if IS_APPLY_NATIVE else _torch.autograd.function._SingleLevelFunction,
    "apply",
)
# The native `apply` looks this up on the class, then turns gradients off, then looks up `forward`.
CONTEXT_CLASS = "_backward_cls"
# `checkpoint`, under any name, calls one of these.
CHECKPOINT_GENERATORS = [
    (torch.utils.checkpoint, name)
    for name in ("_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl")
    if hasattr(torch.utils.checkpoint, name)
]
# The methods of a process group behind all_gather_into_tensor and reduce_scatter_tensor. PyTorch 2.13 added
# the second of each pair, and kept the first.
ALL_GATHER_INTO_TENSOR = ("_allgather_base", "all_gather_single")
REDUCE_SCATTER_TENSOR = ("_reduce_scatter_base", "reduce_scatter_single")
ONCE_DIFFERENTIABLE_ERROR = (_C._functions, "DelayedError")
COND_OPERATOR_CALL = (type(_torch.ops.higher_order.cond), "__call__")
AUTOGRAD_ENGINE = (torch.autograd.Variable, "_execution_engine")


# Dispatch


class _OperatorMode(TorchDispatchMode):
    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would wrap the handler, and import Dynamo to do so.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The dispatcher has hidden the caller's state, such as whether autocast is on.
        with _C._RestorePythonTLSSnapshot():
            return self._handler(func, args, kwargs or {})


class _KernelMode(_OperatorMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _C._ExcludeDispatchKeyGuard(_key_set(*_PYTHON)):  # or the modes beneath would see it
            return self._handler(func, args, kwargs or {})


class _FunctionMode(TorchFunctionMode):
    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


class _Plain:
    __slots__ = ("_functions", "_keys")

    def __init__(self, include: Any, exclude: Any) -> None:
        self._keys = _C._ForceDispatchKeyGuard(include, exclude)
        self._functions = _C.DisableTorchFunction()

    def __enter__(self) -> None:
        self._keys.__enter__()
        self._functions.__enter__()

    def __exit__(self, *error: object) -> None:
        self._functions.__exit__(*error)
        self._keys.__exit__(*error)


@cache
def _key_set(*names: str) -> Any:
    keys = _C.DispatchKeySet(getattr(_Key, names[0]))
    for name in names[1:]:
        keys = keys.add(getattr(_Key, name))
    return keys


_PYTHON = ("Python", "PythonTLSSnapshot")
_AUTOCAST = ("AutocastCPU", "AutocastCUDA")
_AUTOGRAD = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")


class Interception:
    """Routes this thread's operators and torch functions to two handlers."""

    def __init__(self, on_operator: Callable[..., Any], on_function: Callable[..., Any]) -> None:
        self._on_operator, self._on_function = on_operator, on_function
        self._include = _C._dispatch_tls_local_include_set()
        self._exclude = _C._dispatch_tls_local_exclude_set() | _key_set(*_AUTOCAST)
        self._plain_exclude = self._exclude | _key_set(*_PYTHON)

    @contextmanager
    def start(self) -> Iterator[None]:
        # A list that indexes a tensor on a GPU becomes a constant, and need not go there for that.
        lifted_on_cpu = _C._only_lift_cpu_tensors()
        _C._set_only_lift_cpu_tensors(True)
        try:
            with (
                _C._AutoDispatchBelowADInplaceOrView(),
                _OperatorMode(self._on_operator),
                _FunctionMode(self._on_function),
            ):
                yield
        finally:
            _C._set_only_lift_cpu_tensors(lifted_on_cpu)

    def suspend(self) -> AbstractContextManager[None]:
        """Plain PyTorch, with autograd and without autocast."""
        return _Plain(self._include, self._plain_exclude)

    @contextmanager
    def resume(self, autocast_on: str | None = None) -> Iterator[None]:
        """Undoes `suspend`, but leaves autocast off for all other kinds of device than `autocast_on`."""
        exclude = self._exclude - _key_set(f"Autocast{autocast_on.upper()}") if autocast_on else self._exclude
        with (
            _C._ForceDispatchKeyGuard(self._include | _key_set(*_PYTHON), exclude),
            _C._EnableTorchFunction(),
            self.start(),
        ):
            yield


@contextmanager
def kernels_through(handler: Callable[..., Any]) -> Iterator[None]:
    """While the interception is suspended, this routes what autograd passes on to the handler."""
    include, exclude = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    with (
        _C._ForceDispatchKeyGuard(include | _key_set(*_PYTHON), exclude - _key_set(*_PYTHON)),
        _KernelMode(handler),
    ):
        yield


def native_autograd() -> AbstractContextManager[None]:
    """Lets PyTorch's autograd run above the interception, which then sees its derivative formulas."""
    exclude = _C._dispatch_tls_local_exclude_set() - _key_set(*_AUTOGRAD)
    guard: AbstractContextManager[None] = _C._ForceDispatchKeyGuard(
        _C._dispatch_tls_local_include_set(), exclude
    )
    return guard


def no_torch_function() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = _C.DisableTorchFunction()
    return guard
