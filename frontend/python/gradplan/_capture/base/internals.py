"""Every private API of PyTorch that the capture uses. A new release should need changes only here."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import CellType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.amp.grad_scaler import GradScaler
from torch.overrides import TorchFunctionMode
from torch.utils import _device, _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_torch: Any = torch
_C: Any = torch._C
_Key = _C.DispatchKey
_Function = TypeVar("_Function", bound=Callable[..., Any])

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
NO_DATA = "gradplan has yet to compute this tensor, so native code cannot take its address"


def tensor_without_data(
    cls: Any,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    device: torch.device,
    requires_grad: bool = False,
    offset: int = 0,
) -> Any:
    """Native code that asks for its address gets an exception with the text NO_DATA."""
    tensor = _torch.Tensor._make_wrapper_subclass(
        cls, shape, strides, offset, None, dtype, torch.strided, device, False, requires_grad
    )
    _C._set_storage_access_error_msg(tensor, NO_DATA)
    return tensor


swap_contents: Callable[[Tensor, Tensor], None] = _C._swap_tensor_impl


def release_memory(tensor: Tensor, message: str) -> None:
    """From now on, whatever reads or writes its elements gets a RuntimeError with this text."""
    _C._set_storage_access_error_msg(tensor, message)


def release_storage(storage: torch.UntypedStorage, message: str) -> None:
    """The same for every tensor in it."""
    _C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


has_memory: Callable[[Tensor], bool] = _C._has_storage
norms_of: Callable[..., Sequence[Tensor]] = torch._foreach_norm


def take_layout(tensor: Tensor, source: Tensor) -> None:
    """Gives one tensor without data the shape and strides of another."""
    with no_operator_modes():
        _C.TensorBase.data.__set__(tensor, source)


def computes_its_own_way(tensor: Tensor) -> bool:
    """Whether it is of a subclass that overrides operators, or quantized."""
    return bool(tensor.is_quantized or _C._dispatch_keys(tensor).has(_Key.Python))


def overrides_functions(tensor: Tensor) -> bool:
    handler = type(tensor).__torch_function__
    inherited = getattr(handler, "__func__", None) is vars(Tensor)["__torch_function__"].__func__
    return handler is not NO_TORCH_FUNCTION and not inherited


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells, in C++, whether others have their classes, layouts and flags. It may say no where they do."""
    guards = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


def is_alias(a: Tensor, b: Tensor) -> bool:
    return bool(_C._is_alias_of(a, b))


def add_to_each(tensors: list[Tensor], number: float) -> None:
    _torch._foreach_add_(tensors, number)


def hooks_of(tensor: Tensor, after_accumulation: bool) -> dict[int, Callable[..., Any]] | None:
    """PyTorch's engine holds this very dict."""
    hooks: Any = tensor._post_accumulate_grad_hooks if after_accumulation else tensor._backward_hooks
    return hooks  # type: ignore[no-any-return]


def needs_engine(hook: Any) -> bool:
    """As those of `register_multi_grad_hook` do, which ask it about the running pass."""
    return getattr(hook, "__module__", None) == torch.autograd.graph.__name__


backward_pass_id: Callable[[], int] = _C._current_graph_task_id


def is_in_backward_pass() -> bool:
    return backward_pass_id() != -1


def _is_pinned(tensor: Tensor) -> bool:
    if not _torch.cuda.is_initialized():
        return False
    with no_operator_modes():
        return tensor.is_pinned()


_ONLY_ONE_TENSOR = 2  # uses of a storage: its Python object is the other. An array holds a second tensor.


def _owns_its_memory(storage: torch.UntypedStorage) -> bool:
    """As one from `torch.load` does. Then its address is also what its deleter gets, a few words on."""
    return list((ctypes.c_size_t * 8).from_address(storage._cdata)).count(storage.data_ptr()) > 1


def has_foreign_memory(tensor: Tensor) -> bool:
    """Whether a NumPy array or the like may share it. PyTorch cannot resize such memory.

    Nor can it resize the shared or pinned memory of a data loader's batches, which are too large to copy.
    """
    if not has_memory(tensor) or (storage := tensor.untyped_storage()).resizable():
        return False
    is_private = _C._storage_Use_Count(storage._cdata) <= _ONLY_ONE_TENSOR and _owns_its_memory(storage)
    return not is_private and not storage.is_shared() and storage.nbytes() > 0 and not _is_pinned(tensor)


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_neg().resolve_conj().contiguous().view(-1).view(torch.uint8)


def bytes_of(tensor: Tensor) -> bytes:
    """For one on the CPU."""
    with no_operator_modes():
        dense = tensor.detach().resolve_neg().resolve_conj().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def has_hooked_accumulator(leaf: Tensor) -> bool:
    """Python can list a node's hooks only through the handle of another."""
    with no_operator_modes(), torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    return False


is_transform_wrapper: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor


def is_batched(value: Any) -> bool:
    while is_transformed(value) and not _C._functorch.is_batchedtensor(value):
        value = _C._functorch.get_unwrapped(value)
    return is_transformed(value)


def is_transformed(value: Any) -> bool:
    """Whether it is one of torch.func's wrappers."""
    return isinstance(value, Tensor) and is_transform_wrapper(value)


in_transform: Callable[[], bool] = _C._are_functorch_transforms_active
is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled
float32_precision: Callable[[str, str], str] = _C._get_fp32_precision_getter
is_cudnn_enabled: Callable[[], bool] = _C._get_cudnn_enabled
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
saved_tensors_hooks: Callable[[bool], Any] = _C._autograd._top_saved_tensors_default_hooks


def in_forward_mode() -> bool:
    return bool(_torch.autograd.forward_ad._current_level >= 0)


def default_device() -> torch.device | None:
    """That of `torch.set_default_device` or `with torch.device(...)`."""
    device: torch.device | None = _device.CURRENT_DEVICE
    return device


constructors: Callable[[], set[Any]] = _device._device_constructors


def saves_its_result(node: Any) -> bool:
    return hasattr(type(node), "_saved_result")


@cache
def _names_of_saved(kind: type) -> list[str]:
    return [name.replace("_raw", "", 1) for name in dir(kind) if name.startswith("_raw_saved_")]


def storages_saved_by(node: Any) -> Iterator[int]:
    """As `storage_id` tells them apart."""
    kind: Any = type(node)
    for name in _names_of_saved(kind):
        try:
            saved = getattr(node, name, None)
        except RuntimeError:  # it has been written to since
            continue
        yield from (storage_id(each) for each in _pytree.tree_leaves(saved) if isinstance(each, Tensor))


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def backward_needs(node: Any) -> bool:
    """Whether the running backward pass goes on to this node."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # it is a leaf's, whose gradient the pass returns
        return True


# The pytree registry


def is_pytree(kind: type) -> bool:
    return kind in _pytree.SUPPORTED_NODES


def flatten_pytree(tree: Any) -> tuple[list[Any], Any]:
    """Its children, and the context that rebuilding it needs."""
    return _pytree.SUPPORTED_NODES[type(tree)].flatten_fn(tree)


def unflatten_pytree(kind: type, children: list[Any], context: Any) -> Any:
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)


# Modules and optimizers

# In newer releases, distributions ask through this function whether their arguments are valid.
DISTRIBUTION_CHECK = "_all_true_or_runtime_assert"
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
STEP_WAS_CALLED = "_opt_called"  # a scheduler warns if it steps before this is set


def parameters_in(module: nn.Module) -> list[Tensor]:
    """With repeats. It makes no names, and so is several times as fast as `parameters()`."""
    modules, seen = [module], {id(module)}
    for each in modules:
        for child in each._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return [x for each in modules for x in each._parameters.values() if x is not None]


def persistent_buffers(module: nn.Module) -> list[Tensor]:
    buffers = module.named_buffers(recurse=False)
    return [buffer for name, buffer in buffers if name not in module._non_persistent_buffers_set]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def copy_of(optimizer: torch.optim.Optimizer) -> Any:
    """A shallow one with no hooks, whose `step` is its class's."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), _optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    vars(copy).pop("step", None)
    return copy


def step_cell(kind: type[torch.optim.Optimizer]) -> CellType:
    """Holds the class's own `step`, within all that PyTorch wraps around it, such as the hooks."""
    wrapper: Any = kind.step
    while hasattr(wrapper.__wrapped__, "__wrapped__"):
        wrapper = wrapper.__wrapped__
    cell: CellType = wrapper.__closure__[wrapper.__code__.co_freevars.index("func")]
    return cell


HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__
"""The code around every optimizer's `step`."""


def needs_own_reducer(wrapper: nn.Module) -> str | None:
    """The feature of a DistributedDataParallel for which it does, if any."""
    own = vars(wrapper)
    features = {
        "a communication hook": own.get("_comm_hooks") or own.get("buffer_hook"),
        "join()": own["_join_config"].enable,
        "mixed_precision": own.get("mixed_precision"),
        "a delayed all-reduce": own.get("_delay_all_reduce_params"),
    }
    return next((name for name, is_used in features.items() if is_used), None)


def version_of(tensor: Tensor) -> int:
    return tensor._version


def after_backward_pass(callback: Callable[[], None]) -> None:
    """For a hook of the pass that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def python_source_of(script_function: Any) -> Callable[..., Any] | None:
    return getattr(script_function, "_torchdynamo_inline", None)


def forget_optimizations(script_function: Any) -> None:
    script_function._debug_flush_compilation_cache()


def is_reentrant_checkpoint(function: type) -> bool:
    return function is torch.utils.checkpoint.CheckpointFunction


def has_setup_context(function: Any) -> bool:
    return bool(_torch.autograd.function._is_setup_context_defined(function.setup_context))


def apply_natively(function: type, *args: Any, **kwargs: Any) -> Any:
    return vars(_C._FunctionBase)["apply"].__get__(None, function)(*args, **kwargs)


def scaler_state(scaler: GradScaler) -> dict[str, tuple[Tensor | None, float]]:
    """Its tensors by name, each with its first value."""
    if not scaler.is_enabled():
        return {}
    return {"scale": (scaler._scale, scaler._init_scale), "growth_tracker": (scaler._growth_tracker, 0)}


def is_in_mid_iteration(scaler: GradScaler) -> bool:
    """Whether it has checked gradients since its last `update()`."""
    states = vars(scaler).get("_per_optimizer_states", {})
    return any(state["found_inf_per_device"] for state in states.values())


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
SCALER_START = (GradScaler, "_lazy_init_scale_growth_tracker")
SCALER_STEP = (GradScaler, "_maybe_opt_step")
SCALER_TENSORS = ("_scale", "_growth_tracker")
LOADER_NEXT = (torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")
MODULE_BACKWARD_HOOK = (torch.utils.hooks.BackwardHook, "_apply_on_tensors")
MODULE_CALL = (nn.Module, "_call_impl")
SCRIPT_METHOD = _C.ScriptMethod
AUTOGRAD_ENGINE = (torch.autograd.Variable, "_execution_engine")


# Torch functions

COND = _torch.ops.higher_order.cond
UNSCALE, UPDATE_SCALE = _torch._amp_foreach_non_finite_check_and_unscale_, _torch._amp_update_scale_
MAKE_SUBCLASS = Tensor._make_subclass
TO_DLPACK = _C._to_dlpack
BOOKKEEPING = (
    *(_C._set_grad_enabled, _C._set_multithreading_enabled, _torch._has_compatible_shallow_copy_type),
    *(_torch.ops.profiler._record_function_enter_new, _torch.ops.profiler._record_function_exit),
    *(_torch.amp.autocast_mode._enter_autocast, _torch.amp.autocast_mode._exit_autocast),
    _torch.ops.profiler._record_function_enter_new.default,
    _torch.ops.profiler._record_function_exit._RecordFunction,
    *(_torch.Tensor._backward_hooks.__get__, _torch.Tensor._post_accumulate_grad_hooks.__get__),
)
"""They come to a mode, but compute nothing."""


def hidden_from_dynamo(function: _Function) -> _Function:
    """Within torch.compile, it would trace our own code. Unlike the public way, this imports nothing yet."""
    return _torch._disable_dynamo(function)  # type: ignore[no-any-return]


# Dispatch


class ThreadMode(TorchDispatchMode):
    """PyTorch's own saves and restores flags of the whole process, which modes on two threads leave set.

    torch.compile would then skip every function.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would wrap the handler, and import Dynamo to do so.

    def __enter__(self) -> Any:
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: Any) -> None:
        _C._pop_torch_dispatch_stack(None)


class _OperatorMode(ThreadMode):
    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler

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


push_function_mode: Callable[[Any], None] = _C._push_on_torch_function_stack
pop_function_mode: Callable[[], Any] = _C._pop_torch_function_stack
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
push_operator_mode: Callable[[Any], None] = _C._push_on_torch_dispatch_stack
operator_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
no_operator_modes: Callable[[], AbstractContextManager[None]] = _C._DisableTorchDispatch


class function_modes_aside:
    """Takes them off the stack."""

    __slots__ = ("_modes",)

    def __enter__(self) -> None:
        self._modes = [pop_function_mode() for _ in range(function_mode_count())]

    def __exit__(self, *_: object) -> None:
        for mode in reversed(self._modes):
            push_function_mode(mode)


class Listener(ThreadMode):
    """Gets the operators beneath autograd, and must run them itself."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


def sets_default_device(mode: Any) -> bool:
    return isinstance(mode, _device.DeviceContext)


def pop_operator_mode(mode: Any) -> bool:
    """Only if it is the innermost."""
    count = operator_mode_count()
    if count == 0 or _C._get_dispatch_stack_at(count - 1) is not mode:
        return False
    _C._pop_torch_dispatch_stack(None)
    return True


@contextmanager
def plain_pytorch() -> Iterator[None]:
    """Autograd as a new thread has it, wherever this is called: no mode, transform, autocast or hook."""
    hooks = []
    while (pair := saved_tensors_hooks(True)) is not None:
        hooks.append(pair)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        with _disable_current_modes():
            include = _C._dispatch_tls_local_include_set() | _key_set("ADInplaceOrView")
            exclude = _C._dispatch_tls_local_exclude_set() - _key_set(*_AUTOGRAD, *_PYTHON)
            with (
                _C._ForceDispatchKeyGuard(include, exclude | _key_set(*_AUTOCAST)),
                function_modes_aside(),
                temporarily_clear_interpreter_stack(),
                torch.inference_mode(False),
            ):
                yield
    finally:
        for pair in reversed(hooks):
            _C._autograd._push_saved_tensors_default_hooks(*pair)
