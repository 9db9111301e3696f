"""Every private name of torch that the frontend depends on: the list to check for a new torch.

A function or class is given an alias here, which costs nothing to call. An attribute of an object
is listed in `ATTRIBUTES` and used where it is needed. scripts/lint_private_names.py enforces both.
The `torch._foreach_*` ops are documented, so they do not count as private.

An alias for a name that this torch lacks raises when it is used, so only its feature breaks.
"""

from __future__ import annotations

import sys
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, NoReturn, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Missing(type):
    """Stands for a name that torch lacks. It is a class, so that one can be derived from it."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        name = next(each.__name__ for each in cls.__mro__ if each.__name__.startswith("torch."))
        raise RuntimeError(
            f"this feature of apex-adapt needs {name}, which torch {torch.__version__} lacks. "
            "Upgrade apex-adapt, or use a release of torch that its docs/install.md lists."
        )

    def __getattr__(cls, name: str) -> Missing:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls


class _Forgiving:
    """A module, with `Missing` for any name that neither it nor its submodules have."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Any:
        path = f"{self.module.__name__}.{name}"
        try:
            found = (
                getattr(self.module, name) if hasattr(self.module, name) else import_module(path)
            )
        except ImportError:
            return Missing(path, (), {})
        return _Forgiving(found) if isinstance(found, ModuleType) else found


_untyped: Any = _Forgiving(torch)
if TYPE_CHECKING:
    import torch as private
    import torch._guards
    import torch._subclasses
    import torch.utils._foreach_utils
    import torch.utils._python_dispatch
    import torch.utils._pytree
    import torch.utils.checkpoint
else:
    private = _untyped


def _forgiven_module(path: str) -> Any:
    return attrgetter(f"{path}.module")(_untyped)


# The dispatcher.
DispatchKey = private._C.DispatchKey
DispatchKeySet = private._C.DispatchKeySet
ExcludeDispatchKeyGuard = private._C._ExcludeDispatchKeyGuard
OpOverload = private._ops.OpOverload
all_op_names = private._C._dispatch_get_all_op_names
dispatch_key_for_device = private._C._dispatch_key_for_device
dispatch_library = private._C._dispatch_library
has_kernel = private._C._dispatch_has_kernel
has_kernel_for_dispatch_key = private._C._dispatch_has_kernel_for_dispatch_key
is_key_excluded = private._C._dispatch_tls_is_dispatch_key_excluded
ops = _forgiven_module("_ops")
parse_dispatch_key = private._C._dispatch_key_parse
set_key_included = _untyped._C._dispatch_tls_set_dispatch_key_included

# Modes, transforms and tracers.
DisableAutocast = private._C._DisableAutocast
DisableFuncTorch = private._C._DisableFuncTorch
DisableTorchFunction = private._C.DisableTorchFunction
DisableTorchFunctionSubclass = private._C.DisableTorchFunctionSubclass
TensorGuards = _untyped._C._dynamo.guards.TensorGuards
TorchDispatchMode = private.utils._python_dispatch.TorchDispatchMode
are_functorch_transforms_active = private._C._are_functorch_transforms_active
disable_dispatch_modes = private.utils._python_dispatch._disable_current_modes
current_dispatch_mode = private.utils._python_dispatch._get_current_dispatch_mode
dispatch_mode_count = private._C._len_torch_dispatch_stack
function_mode_at = private._C._get_function_stack_at
function_mode_count = private._C._len_torch_function_stack
functorch_config = _forgiven_module("_functorch.config")
is_functorch_wrapped = private._C._functorch.is_functorch_wrapped_tensor
is_any_autocast_enabled = private._C._is_any_autocast_enabled
is_jit_tracing = private._C._is_tracing
is_legacy_batched = private._C._functorch.is_legacy_batchedtensor
is_torch_function_enabled = private._C._is_torch_function_enabled
pop_function_mode = private._C._pop_torch_function_stack
pop_mode_temporarily = private.utils._python_dispatch._pop_mode_temporarily
push_function_mode = private._C._push_on_torch_function_stack
return_and_correct_aliasing = private.utils._python_dispatch.return_and_correct_aliasing
set_frame_compiler = private._C._dynamo.eval_frame.set_eval_frame
CompileContext = private._guards.CompileContext
FakeTensor = private._subclasses.FakeTensor
meta_utils = _forgiven_module("_subclasses.meta_utils")

# Autograd.
FunctionBase = private._C._FunctionBase
CheckpointFrame = private.utils.checkpoint._CheckpointFrame
current_autograd_node = private._C._current_autograd_node
current_graph_task_id = private._C._current_graph_task_id
next_sequence_number = private._C._autograd._get_sequence_nr
preserve_version = private.autograd.grad_mode._unsafe_preserve_version_counter
queue_callback = private.autograd.Variable._execution_engine.queue_callback

# The profiler.
ExperimentalConfig: Any = private._C._profiler._ExperimentalConfig
RecordScope = private._C._profiler.RecordScope
enter_range = private._C._autograd._record_function_with_args_enter
exit_range = private._C._autograd._record_function_with_args_exit
is_profiler_enabled = private._C._autograd._profiler_enabled
kineto_available = private._C._autograd.kineto_available

# Modules, tensors and optimizers.
BatchNorm = private.nn.modules.batchnorm._BatchNorm
assert_async = private._assert_async
flatten_dense_tensors = private._utils._flatten_dense_tensors
foreach_supported_types: list[list[Any]] = [
    private.utils._foreach_utils._foreach_supported_types,
    _Forgiving(sys.modules[torch.optim.Optimizer.__module__])._foreach_supported_types,
]
is_alias_of = _untyped._C._is_alias_of
tree_leaves = private.utils._pytree.tree_leaves
tree_map_only = private.utils._pytree.tree_map_only
nn_bindings = _forgiven_module("_C._nn")
unflatten_dense_tensors = private._utils._unflatten_dense_tensors


def process_groups() -> Any:
    """torch's record of this rank's groups. Some builds have no `torch.distributed` to import."""
    return _untyped.distributed.distributed_c10d._world


def new_process_group(*args: Any, **kwargs: Any) -> Any:
    """What `new_group` calls once it has named the group."""
    return _untyped.distributed.distributed_c10d._new_process_group_helper(*args, **kwargs)


def is_compiler_at_work() -> bool:
    """True also in the compiler's own code, which `torch.compiler.is_compiling` may not be."""
    return CompileContext.try_get() is not None


def disable_dynamo(function: _Function) -> _Function:
    """`torch.compiler.disable`, which imports the compiler only at the first call."""
    return cast(_Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def assume_constant_result(function: _Function) -> _Function:
    """The compiler runs the function once, as it traces. torch's decorator would import it."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def subclass_variable() -> Any:
    """The class that stands for a tensor subclass in the compiler's traces. Slow to import."""
    from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable

    return TensorWithTFOverrideVariable


def skip_frames_of(function: Callable[..., Any]) -> None:
    """The compiler starts no graph at this function, but may inline it or compile what it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:  # before torch 2.7
        frames.skip_code(function.__code__)


@disable_dynamo
def saved_tensors_hooks() -> object:
    """The innermost hooks or, before torch 2.8, whether there are any."""
    if hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        return torch._C._autograd._top_saved_tensors_default_hooks(False)
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of it runs more than its `forward`, also by hooks for all modules."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    of_all = vars(torch.nn.modules.module)
    return module._compiled_call_impl is not None or any(
        getattr(module, f"_{kind}_hooks") or of_all[f"_global_{kind}_hooks"] for kind in kinds
    )


def has_aliases(tensor: torch.Tensor) -> bool:
    """Whether any other tensor or array may hold its memory. The storage's own object is none."""
    if not hasattr(torch._C, "_storage_Use_Count"):  # Torch 2.7 has it only if built for CUDA.
        return True
    storage = tensor.untyped_storage()
    return bool(_untyped._C._storage_Use_Count(storage._cdata) > 2)


def is_only_returned() -> bool:
    """In a leaf's hook: whether `autograd.grad` is running, which adds to no `.grad`."""
    node = current_autograd_node()
    return node is not None and _will_execute(node) is None


def may_reach(leaf: torch.Tensor) -> bool:
    """In a hook: whether the running backward pass has a path to this leaf, or will not say."""
    with torch.enable_grad():
        return _will_execute(torch.autograd.graph.get_gradient_edge(leaf).node) is not False


def _will_execute(node: Any) -> bool | None:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # It refuses to answer for a leaf of `autograd.grad`.
        return None


def is_making_fx() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def register_compiler(compiler: Callable[..., Any]) -> None:
    """Makes it a backend of `torch.compile`, under its own name."""
    from torch._dynamo import register_backend

    register_backend(compiler)


def inductor(mode: str | None, options: Any) -> Callable[..., Any]:
    """The compiler that `torch.compile` makes for the backend "inductor"."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


ATTRIBUTES = {
    "Tensor": (
        "_base",
        "_grad",
        "_is_zerotensor",
        "_make_wrapper_subclass",
        "_use_count",
        "_version",
    ),
    "DTensor": ("_local_tensor",),
    "autograd.Node": ("_input_metadata", "_saved_approximate", "_saved_self", "_sequence_nr"),
    "autograd.Function": ("_backward_cls", "_raw_saved_tensors"),
    "OpOverload": ("_schema",),
    "Library": ("_destroy",),
    "Module": (
        "_apply",
        "_backward_hooks",
        "_backward_pre_hooks",
        "_buffers",
        "_forward_hooks",
        "_forward_pre_hooks",
        "_load_from_state_dict",
        "_modules",
        "_parameters",
        "_register_load_state_dict_pre_hook",
        "_register_state_dict_hook",
        "_replicate_for_data_parallel",
        "_save_to_state_dict",
        "_state_dict_hooks",
    ),
    "OptimizedModule": ("_orig_mod",),
    "DistributedDataParallel": (
        "_authoritative_rank",
        "_comm_hooks",
        "_delay_all_reduce_params",
        "_passing_sync_batchnorm_handle",
        "_sync_final_model",
    ),
    "Reducer": ("_autograd_hook", "_remove_autograd_hooks", "_update_process_group"),
    "ProcessGroup": ("_device_types", "_get_backend"),
    "Backend": ("_get_sequence_number_for_group",),
    "Backend.Options": ("_timeout",),
    "torch.distributed": ("_register_comm_hook",),
    "torch.distributed.distributed_c10d": ("_get_default_store",),
    "PipelineSchedule": ("_has_backward",),
    "Optimizer": ("_opt_called", "_optimizer_step_post_hooks", "_optimizer_step_pre_hooks"),
    "GradScaler": ("_get_scale_async", "_per_optimizer_states"),
    "torch.autograd.forward_ad": ("_current_level",),
    "torch.autograd.profiler": ("_prepare_profiler",),
    "torch._ops": ("_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS", "_higher_order_ops"),
    "torch.jit._builtins": ("_find_builtin", "_register_builtin"),
    "torch.ops.aten": (
        "_grouped_mm",
        "_to_copy",
        "_unsafe_view",
        "_amp_update_scale_",
    ),
    "torch.ops.mkldnn": ("_is_mkldnn_bf16_supported", "_is_mkldnn_fp16_supported"),
}
"""The private attributes that the frontend reads, sets or calls, by what has them."""
