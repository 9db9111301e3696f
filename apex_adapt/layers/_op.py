"""Declares a layer's ops, and leads from a layer to a backend. See docs/add-a-layer.md.

A layer on an accelerator is bound by the host's time, and a trip through torch's dispatcher into
Python costs more than the launch. So plain tensors go straight to the backend, and only what traces
or intercepts ops is shown the one that is registered with `torch.library`.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from .. import _torch
from ..dispatch._layer_contract import Kernel, LayerOp, add_layer_op
from ..dispatch._registry import REFERENCE, load_backend
from ..dispatch._runtime import runtime
from ..dispatch._walk import is_lazy
from ._arguments import PLAIN_TYPES, autocast_dtype, check_memory, is_transformed
from ._repeats import Repeats, Way

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
"""The dtypes that kernels take."""

_LIBRARY = torch.library.Library("apex_adapt", "FRAGMENT")


def declare(
    schema: str,
    shapes: Kernel,
    *,
    flops: int | None = None,
    matmul: Callable[..., tuple[int, int, int]] | None = None,
    arrange: Callable[..., Sequence[Any]] | None = None,
    composition: Kernel | None = None,
) -> Callable[[Kernel], Op]:
    """A decorator that turns an op's reference maths into the op.

    The reference is plain torch that autograd can follow, which is how double backward works. All
    the functions below take the op's arguments by position.

    Args:
        schema: As for `torch.library`, with the tensors first and a name for each result.
        shapes: Returns uninitialized results, for tracers and for compiled kernels to fill.
        flops: For the profiler, per element of the largest argument.
        matmul: For the profiler, returns the (M, N, K) of an op that is a matrix product.
        arrange: Returns the arguments with the strides that a backend takes. By default it makes
            every tensor contiguous.
        composition: Serves the op from other ops, on any backend that has nothing better. That is
            no fallback. Without `flops` or `matmul`, the profiler shows those other ops instead.
    """

    def decorate(reference: Kernel) -> Op:
        name = _LIBRARY.define(schema)
        parsed = getattr(torch.ops.apex_adapt, name).default._schema
        arguments = {arg.name: str(arg.real_type) for arg in parsed.arguments}
        tensors = [argument for argument, kind in arguments.items() if "Tensor" in kind]
        arranged = arrange or partial(_all_contiguous, len(tensors))
        declaration = LayerOp(
            name,
            arguments=arguments,
            defaults={a.name: a.default_value for a in parsed.arguments if a.has_default_value()},
            written=[a.name for a in parsed.arguments if a.alias_info and a.alias_info.is_write],
            results=[result.name for result in parsed.returns],
            shapes=shapes,
            prepare=partial(_prepare, tensors, arranged),
            reference=reference,
            composition=composition,
            flops=flops,
            matmul=matmul,
        )
        add_layer_op(declaration)
        return Op(declaration, len(tensors), arranged)

    return decorate


def _prepare(names: Sequence[str], arrange: Kernel, *args: Any) -> Sequence[Any]:
    for name, tensor in zip(names, args):
        if tensor is not None:
            check_memory(name, tensor)
    return arrange(*args)


def _all_contiguous(count: int, *args: Any) -> tuple[Any, ...]:
    return (*map(contiguous, args[:count]), *args[count:])


class Op:
    """A declared op. Call it with all the arguments of its schema, by position."""

    def __init__(self, declaration: LayerOp, tensor_count: int, arrange: Kernel) -> None:
        self._declaration = declaration
        self._registered = getattr(torch.ops.apex_adapt, declaration.name).default
        self._count = tensor_count
        self._arrange = arrange
        self._apply: Any = None
        self._repeats = Repeats()
        _LIBRARY.impl(declaration.name, self._completed(self._run), "CompositeExplicitAutograd")
        shapes = self._completed(declaration.shapes)
        torch.library.register_fake(self._registered, shapes, lib=_LIBRARY)

    def differentiate(
        self, save: Callable[[Any, Sequence[Any], Any], None], backward: Callable[..., Any]
    ) -> None:
        """Takes the two halves of an `autograd.Function`.

        `save(ctx, inputs, output)` is its `setup_context`. `backward(ctx, *gradients)` gets None
        for a gradient of zeros. It returns a tuple, and may leave out the Nones at the end.

        A node may be given a `backward_instead`, which is tried first, and may decline with None.
        """

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            ctx.set_materialize_grads(False)
            save(ctx, inputs, output)

        def forward(ctx: Any, *args: Any) -> Any:
            inputs, kernel = args[:-1], args[-1]
            output = kernel(*inputs)
            ctx.materialize_grads = False
            save(ctx, inputs, output)
            return output

        def padded_backward(ctx: Any, *gradients: Tensor | None) -> Any:
            instead = getattr(ctx, "backward_instead", None)
            leading = instead and instead(ctx, *gradients)
            if leading is None:
                is_given = gradients[0] is not None or any(g is not None for g in gradients)
                leading = backward(ctx, *gradients) if is_given else ()
            return (*leading, *[None] * (len(ctx.needs_input_grad) - len(leading)))

        torch.library.register_autograd(
            self._registered, padded_backward, setup_context=setup_context, lib=_LIBRARY
        )
        name = "Fused" + self._declaration.name.title().replace("_", "")
        methods = {"forward": staticmethod(forward), "backward": staticmethod(padded_backward)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        # Function.apply only adds support for torch.func, which takes another way here.
        self._apply = vars(_torch.FunctionBase)["apply"].__get__(None, function)
        function._backward_cls.apply = padded_backward  # Torch would look it up at each call.

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Other tracers show as modes and fake tensors.
            return self._registered(*args)
        if way := self._repeats.find(args):
            return way[0](*args, *way[1])
        return self._find_a_way(args)

    def way_of(self, *args: Any) -> Way:
        """For a caller that has just made this call, and that itself recognizes others like it."""
        return self._repeats.find(args) or (self, ())

    def _find_a_way(self, args: tuple[Any, ...]) -> Any:
        plain, wants_grad, has_grad_mode = True, False, torch.is_grad_enabled()
        for tensor in args[: self._count]:
            if tensor is not None:
                if type(tensor) not in PLAIN_TYPES:
                    plain = False
                if has_grad_mode and not wants_grad:
                    wants_grad = tensor.requires_grad

        if wants_grad and self._apply is None:
            return self._in_plain_torch("its gradient is being differentiated", args)
        if is_transformed(args[0]):
            return self._in_plain_torch("a transform or a tracer needs torch's own ops", args)
        if _torch.dispatch_mode_count() or args[0].is_meta:
            return self._registered(*args)
        if not plain:
            if isinstance(args[0], _torch.FakeTensor):
                return self._registered(*args)
            return self._in_plain_torch("a tensor subclass has no memory for a kernel", args)
        output = self._apply(*args, self._run) if wants_grad else self._run(*args)
        is_due = self._repeats.is_due(args[0])
        if is_due and (kernel := runtime().repeated_layer(self._declaration, args, output)):
            self._repeats.learn(args, (self._apply, (kernel,)) if wants_grad else (kernel, ()))
        return output

    def reference(self, *args: Any) -> Any:
        """The op in plain torch."""
        return self._declaration.reference(*args)

    def _run(self, *args: Any) -> Any:
        return runtime().run_layer(self._declaration, args)

    def _in_plain_torch(self, reason: str, args: Sequence[Any]) -> Any:
        fall_back(self._declaration.family, args[0].device, reason)
        return self.reference(*self._arrange(*args))

    def _completed(self, function: Kernel) -> Kernel:
        """torch's dispatcher leaves out the last arguments where they have their defaults."""
        defaults = [self._declaration.defaults.get(name) for name in self._declaration.arguments]
        return lambda *args: function(*args, *defaults[len(args) :])


class Check(NamedTuple):
    name: str
    function: Callable[..., None]
    axes: Sequence[Sequence[Any]]
    needs_inf: bool


CHECKS: list[Check] = []


def check(*axes: Sequence[Any], needs_inf: bool = False) -> Callable[[Kernel], Kernel]:
    """A decorator that adds a function `_check_NAME(trial, *values)` to the conformance suite.

    It runs once for each combination of one value from each axis. One that `needs_inf` is left out
    on a chip that clamps an overflow.
    """

    def add(function: Kernel) -> Kernel:
        CHECKS.append(Check(function.__name__.replace("_check_", ""), function, axes, needs_inf))
        return function

    return add


def fall_back(op: str, device: torch.device, reason: str) -> None:
    """Records that `op` runs in plain torch, unless the profile has it do so anyway."""
    if runtime().backend_for(op, device) is not load_backend(REFERENCE):
        runtime().fall_back(op, reason)


def leaves_to_torch(op: str, layer: str, x: Tensor) -> bool:
    """Whether torch's own ops would be faster, given that every other tensor has x's dtype."""
    if torch.compiler.is_dynamo_compiling() or type(x) not in PLAIN_TYPES or x.is_meta:
        return False
    if x.dtype is not torch.float32 and autocast_dtype(x) is not None:
        return False
    return runtime().leaves_to_torch(op, layer, x)


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else _stored(x).contiguous()


def contiguous_rows(x: Tensor | None) -> Tensor | None:
    return _stored(x) if x is not None and x.stride(-1) == 1 else contiguous(x)


def evenly_spaced_rows(x: Tensor | None) -> Tensor | None:
    """x, copied only if a matrix with contiguous rows cannot stand for it."""
    if x is None or x.is_contiguous() or x.stride(-1) != 1:
        return contiguous(x)
    return _stored(x).reshape(-1, x.shape[-1]).view(x.shape)


def _stored(x: Tensor) -> Tensor:
    """With its values in memory, where the gradient of `sgn`, for one, has none."""
    return x.clone() if is_lazy(x) else x


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def empty_statistic(x: Tensor) -> Tensor:
    """One number per row of x."""
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    return x.new_empty(x.numel() // x.shape[-1], dtype=dtype)


def wide(x: Tensor) -> Tensor:
    """x in the dtype that maths runs in."""
    return x if x.dtype is torch.float64 else x.float()


def column_sums(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).sum(0)
