"""Everything that this package changes in torch for the whole process.

Each patch says why it is needed, and by which releases of torch. None is applied on import, and
`amp.reset()` undoes them. `apex-adapt run` has its own, in `compat/_redirect`.
"""

from __future__ import annotations

import warnings
from contextlib import ExitStack, contextmanager
from functools import lru_cache, wraps
from typing import Any, Callable, Iterable, Iterator, Mapping

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import swa_utils
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import CheckpointFunction

from .. import _torch

Kernels = Mapping[Any, Callable[..., Any]]
"""Python kernels, by the overload of the op that each is for."""

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_all: list[Patch] = []


class Patch:
    """Made from a generator that changes torch, yields, and changes it back."""

    def __init__(self, change: Callable[..., Iterator[None]]) -> None:
        self.__doc__ = change.__doc__
        self._change, self._applied = contextmanager(change), ExitStack()
        self.is_applied = False
        _all.append(self)

    def apply(self, *args: Any) -> None:
        """Replaces any earlier application."""
        self.undo()
        self._applied.enter_context(self._change(*args))
        self.is_applied = True

    def undo(self) -> None:
        self.is_applied = False
        self._applied.close()


def undo_all() -> None:
    for patch in reversed(_all):
        patch.undo()


@Patch
def autocast_rules(key: str, kernels: Kernels) -> Iterator[None]:
    """At O1, on every release: each device's autocast lacks some of the rules that CUDA's has."""
    with _registered(kernels, key):
        yield


BEFORE_AUTOCAST = "DeferredInit"
"""A dispatch key that is tried before autocast's, and that torch has no use for."""


@Patch
def autocast_filter(kernels: Kernels) -> Iterator[None]:
    """At O1, on every release: autocast cannot tell a model's matmul from a dataset's.

    The kernels run only in a thread that switches `BEFORE_AUTOCAST` on.
    """
    _let_other_ops_pass()
    with _registered(kernels, BEFORE_AUTOCAST):
        yield


@Patch
def compiled_backward_without_autocast() -> Iterator[None]:
    """At O1, from torch 2.8: the compiler would cast the backward of an fp32 region."""
    with ExitStack() as stack:
        if hasattr(_torch.functorch_config, "backward_pass_autocast"):
            stack.enter_context(_replaced(_torch.functorch_config, "backward_pass_autocast", "off"))
        yield


@Patch
def widened_matmuls(kernels: Kernels) -> Iterator[None]:
    """On a CPU without 16-bit instructions, on every release: torch's emulation is very slow."""
    with _registered(kernels, "BackendSelect", with_keyset=True):
        yield


@Patch
def averaged_model(decorate: Decorator) -> Iterator[None]:
    """With 16-bit weights, on every release: `AveragedModel` refuses a model narrower than it."""
    name = "_group_tensors_by_device_and_dtype"
    with _replaced(swa_utils, name, decorate(getattr(swa_utils, name))):
        yield


@Patch
def recomputation(decorate: Decorator) -> Iterator[None]:
    """With 16-bit weights, on every release: checkpointing restores no function mode."""
    frame, reentrant = _torch.CheckpointFrame, CheckpointFunction

    def decorating(original: Callable[..., Any]) -> Callable[..., Any]:
        return wraps(original)(lambda x, function, *rest: original(x, decorate(function), *rest))

    with ExitStack() as stack:
        stack.enter_context(_replaced(frame, "__init__", decorating(frame.__init__)))
        forward = staticmethod(decorating(reentrant.forward))
        stack.enter_context(_replaced(reentrant, "forward", forward))
        yield


CHECKPOINT_FUNCTIONS = ("_get_optim_state_dict", "_load_optim_state_dict")


@Patch
def traced_attributes() -> Iterator[None]:
    """With 16-bit weights, from torch 2.7: `weight.dtype` is not traced under a function mode.

    For a subclass of `Parameter`, it calls a `__torch_function__` that the class has switched off.
    """
    variable, switched_off = _torch.subclass_variable(), torch.nn.Parameter.__torch_function__
    original = variable.var_getattr

    def var_getattr(self: Any, trace: Any, name: str) -> Any:
        state = getattr(trace, "symbolic_torch_function_state", None)
        if state is None or self.class_type.__torch_function__ is not switched_off:
            return original(self, trace, name)
        with _replaced(state, "torch_function_mode_enabled", False):
            return original(self, trace, name)

    with _replaced(variable, "var_getattr", var_getattr):
        yield


@Patch
def checkpoint_names(decorate: Decorator) -> Iterator[None]:
    """With masters, on every release: distributed checkpoints cannot name an optimizer's tensors.

    `get_state_dict` and `set_state_dict` look for them in the model, and have no hook for that.
    """
    from torch.distributed.checkpoint import state_dict

    with ExitStack() as stack:
        for name in CHECKPOINT_FUNCTIONS:
            stack.enter_context(_replaced(state_dict, name, decorate(getattr(state_dict, name))))
        yield


@Patch
def foreach_types(*classes: type) -> Iterator[None]:
    """Under amp, on every release: torch's multi-tensor paths take only the classes it lists."""
    for listed in _torch.foreach_supported_types:
        listed.extend(classes)
    yield
    for listed in _torch.foreach_supported_types:
        listed[:] = [x for x in listed if x not in classes]


@Patch
def new_parameters(*classes: type) -> Iterator[None]:
    """Under amp, on every release: `Parameter(x)` raises for a subclass, or keeps its class."""
    parameter: Any = torch.nn.Parameter
    original = vars(parameter)["__new__"]

    @wraps(original.__func__)
    def new(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        if issubclass(type(data), classes):  # In torch 2.4 any parameter is an instance of all.
            with _torch.DisableTorchFunctionSubclass():
                data = torch.Tensor.detach(data)
        return original.__func__(cls, data, requires_grad)

    parameter.__new__ = staticmethod(new)
    try:
        yield
    finally:
        parameter.__new__ = original


@Patch
def module_zero_grad(clear: Callable[[Iterable[Any], bool], None]) -> Iterator[None]:
    """Under amp, on every release: it reads each `.grad` that it drops, which would unscale it."""
    original = torch.nn.Module.zero_grad

    @wraps(original)
    def zero_grad(module: torch.nn.Module, set_to_none: bool = True) -> None:
        clear(module.parameters(), set_to_none)
        original(module, set_to_none)

    with _replaced(torch.nn.Module, "zero_grad", zero_grad):
        yield


@Patch
def norm_clip(decorate: Decorator) -> Iterator[None]:
    """Under amp, on every release, for speed alone: `clip_grad_norm_` would read each `.grad`.

    Scripts import it by name, so what is replaced is the function that its decorator calls.
    """
    public: Any = torch.nn.utils.clip_grad.clip_grad_norm_
    with ExitStack() as stack:
        for cell in getattr(public, "__closure__", None) or ():
            if cell.cell_contents is getattr(public, "__wrapped__", public):
                stack.enter_context(_replaced(cell, "cell_contents", decorate(cell.cell_contents)))
        yield


@Patch
def fake_gradients() -> Iterator[None]:
    """Under amp, on every release: a fake tensor refuses a gradient that is wider than it.

    So it is made with what autograd's own slot holds.
    """
    original = _torch.meta_utils.safe_grad

    def safe_grad(tensor: torch.Tensor) -> torch.Tensor | None:
        return tensor._grad if isinstance(tensor, torch.nn.Parameter) else original(tensor)

    with _replaced(_torch.meta_utils, "safe_grad", safe_grad):
        yield


@Patch
def watched_data(watch: Callable[[Any], Any]) -> Iterator[None]:
    """In a fused model, on every release: a write through these aliases leaves no trace."""
    with ExitStack() as stack:
        for name in ("data", "numpy", "__dlpack__"):
            stack.enter_context(_replaced(torch.Tensor, name, watch(getattr(torch.Tensor, name))))
        yield


@Patch
def optimizer_steps(hook: Callable[..., None]) -> Iterator[None]:
    """Under amp, on every release: only this shows an optimizer that amp was never given."""
    with register_optimizer_step_pre_hook(hook):
        yield


@Patch
def added_groups(added: Callable[[Iterable[Any]], None]) -> Iterator[None]:
    """Once a block has reached a plain leaf, on every release: nothing shows that it trains."""
    original = torch.optim.Optimizer.add_param_group

    @wraps(original, updated=())
    def add_param_group(optimizer: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        original(optimizer, param_group)
        added(optimizer.param_groups[-1]["params"])

    with _replaced(torch.optim.Optimizer, "add_param_group", add_param_group):
        yield


@Patch
def module_registrations(hook: Callable[..., None]) -> Iterator[None]:
    """Under amp, on every release: only this shows that a model has been wrapped in DDP."""
    with register_module_module_registration_hook(hook):
        yield


@contextmanager
def marked_reads(kernels: Kernels) -> Iterator[None]:
    """While profiling, on every release: a trace lacks the line that read a value on the host."""
    with _registered(kernels, "BackendSelect", with_keyset=True):
        yield


@lru_cache(maxsize=None)
def _let_other_ops_pass() -> Any:
    """This is never undone, since a thread may still have the key on. It does nothing else."""
    key, ops = _torch.parse_dispatch_key(BEFORE_AUTOCAST), _torch.ops
    ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for op in ops._higher_order_ops.values():
        op.fallthrough(key)
    library = _torch.dispatch_library("IMPL", "_", BEFORE_AUTOCAST)
    library.fallback_fallthrough()
    return library  # The registration lasts as long as this object.


@contextmanager
def _registered(kernels: Kernels, key: str, with_keyset: bool = False) -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered")
            for op, kernel in kernels.items():
                library.impl(op, kernel, key, with_keyset=with_keyset)
        yield
    finally:
        library._destroy()


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
