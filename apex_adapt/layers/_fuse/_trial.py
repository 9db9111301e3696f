"""Records what a module's own code does to tensors, to prove that it is a formula and no more.

The code runs in a `Sandbox`, on `Traced` tensors. Those take only smooth arithmetic, casts and
changes of layout, and hide the sizes that vary between calls. Two smooth functions that agree in
float64 on random values agree everywhere, and so do their gradients.

A trial is small and has stand-ins for the weights, so it works on a model that is sharded,
quantized or on the meta device.
"""

from __future__ import annotations

import inspect
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any, Callable, Iterable, Iterator, NoReturn, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ... import _torch
from ...amp._nested import leaves, map_leaves
from .._arguments import autocast_dtype
from .._guards import Guards
from ._sandbox import Sandbox, Seen

_OPERATORS = ("add", "sub", "mul", "truediv", "pow")
_ARITHMETIC = (
    *("add", "sub", "mul", "div", "pow", "neg", "addcmul", "square", "sqrt", "rsqrt", "reciprocal"),
    *("sum", "mean", "var", "var_mean", "std", "layer_norm", "rms_norm"),
    *("tanh", "erf", "sigmoid", "silu", "gelu"),
)
_LAYOUTS = ("permute", "transpose", "movedim", "unsqueeze", "contiguous", "clone")
_ALONG_A_DIM = {"chunk": 2, "split": 2, "cat": 1, "concat": 1}  # with the position of `dim`
_OPS = frozenset([*_ARITHMETIC, *_LAYOUTS, *_ALONG_A_DIM])
_CASTS = frozenset(["to", "type", "type_as", "float", "double", "half", "bfloat16"])
# These bear only on dtypes, and a proof is for one state of autocast.
_OF_AUTOCAST = (torch.autocast, nullcontext, torch.is_autocast_enabled, torch.get_autocast_dtype)


class Traced:
    """A tensor in a trial: its values in float64, and the dtype that it would really have.

    It has no `values` if the code may only pass it on. Its `sources` are the ids of the leaves
    that it was computed from. Its own names are private, since any other is the tensor's.
    """

    def __init__(
        self,
        trial: Trial,
        values: Tensor | None,
        dtype: torch.dtype | None,
        sources: frozenset[int] | None = None,
    ) -> None:
        vars(self).update(_trial=trial, _values=values, _dtype=dtype, _computed_in=dtype)
        vars(self).update(_sources=sources or frozenset([id(self)]))
        vars(self).update(_version_then=0 if values is None else values._version)

    _trial: Trial
    _values: Tensor | None
    _dtype: torch.dtype | None
    _computed_in: torch.dtype | None
    _sources: frozenset[int]
    _version_then: int

    def __getattr__(self, name: str) -> Any:
        return self._trial.attribute(self, name)

    def __getitem__(self, index: Any) -> Any:
        return self._trial.index(self, index)

    def _refuse(self, *args: Any) -> NoReturn:
        self._trial.refuse("compares, iterates over or assigns to a tensor")

    __setattr__ = __setitem__ = __iter__ = __bool__ = __eq__ = __ne__ = _refuse


def _operator(name: str) -> Callable[..., Any]:
    return lambda x, *others: x._trial.apply(getattr(Tensor, name), x, *others)


for _name in ("neg", *(side + each for each in _OPERATORS for side in ("", "r", "i"))):
    setattr(Traced, f"__{_name}__", _operator(f"__{_name}__"))


class FreeSize:
    """A size that varies between calls, such as the length, and that nothing may depend on."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def _refuse(self, *args: Any) -> NoReturn:
        self._trial.refuse("depends on the size of its input")

    __bool__ = __index__ = __neg__ = __eq__ = __ne__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __sub__ = __mul__ = __truediv__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __floordiv__ = __mod__ = _refuse


class Trial(Sandbox):
    """One run of a model's code.

    Args:
        widths: The sizes that the proof is for. Every other size is `free`.
        like: A tensor of the call that the proof is for. Without one, the proof is for any device
            and any state of autocast, and the code may not ask about them.
    """

    def __init__(self, guards: Guards, widths: Iterable[int], like: Tensor | None = None) -> None:
        super().__init__(guards)
        widths = [width for width in widths if width]
        self.free = next(size for size in count(3, 2) if all(width % size for width in widths))
        self.device = None if like is None else torch.device("cpu") if like.is_meta else like.device
        self.parameters: dict[str, Traced] = {}
        self.numbers: list[float] = []  # those that the code has computed with
        self.op_count = 0
        self.minds_dtypes = False
        self._dtypes = {
            torch.float32,
            torch.float64,
            None if like is None else autocast_dtype(like),
        }
        self._generator = torch.Generator().manual_seed(0)

    def leaf(
        self, dtype: torch.dtype | None, shape: Sequence[int] | None, *scales: float
    ) -> Traced:
        """Random values, off centre. Along the first dimension, they take each scale in turn."""
        self._dtypes.add(dtype)
        if shape is None:
            return Traced(self, None, dtype)
        options: Any = {"dtype": torch.float64, "device": "cpu"}
        values = torch.randn(tuple(shape), generator=self._generator, **options) + 0.5
        if scales and len(shape) > 1:
            for index, row in enumerate(values):
                row *= scales[index % len(scales)]
        return Traced(self, values, dtype)

    def tensor(self, seen: Seen) -> Traced:
        """Only the module's own vectors have values."""
        real, name = seen.real, seen.name.partition("self.")[2]
        self.guard(seen, "dtype", real.dtype)
        if not name.isidentifier() or real.dim() != 1 or not real.is_floating_point():
            return self.leaf(real.dtype, None)
        self.guard(seen, "shape", real.shape)
        if name not in self.parameters:
            self.parameters[name] = self.leaf(real.dtype, real.shape)
        return self.parameters[name]

    def class_of(self, value: Any) -> type:
        found = super().class_of(value)
        return Tensor if found is Traced else found

    def call(self, callee: Seen, /, *args: Any, **kwargs: Any) -> Any:
        real = callee.real
        if real is torch.finfo or (self.device and any(real is each for each in _OF_AUTOCAST)):
            return real(*args, **kwargs)
        if real is F.dropout:
            x, p, training, _ = _bound(real, args, kwargs).values()
            return x if not (p and training) else self.refuse("applies dropout")
        name = getattr(real, "__name__", "")
        if name in _OPS and any(real is getattr(home, name, None) for home in (torch, F)):
            return self.apply(real, *args, **kwargs)
        return super().call(callee, *args, **kwargs)

    def attribute(self, x: Traced, name: str) -> Any:
        if name == "dtype":
            self.minds_dtypes = True
            return self.dtype(x)
        if name == "device" and self.device is not None:
            return self.device
        if name in _CASTS:
            return partial(self._cast, getattr(Tensor, name), x)
        if name in _OPS or (name[-1] == "_" and name[:-1] in _ARITHMETIC):
            return partial(self.apply, getattr(Tensor, name), x)
        if name in ("dim", "ndim", "shape", "size") and self.device is not None:
            sizes = self.values(x).shape
            shape = tuple(FreeSize(self) if size == self.free else size for size in sizes)
            return {
                "dim": lambda: len(shape),
                "ndim": len(shape),
                "shape": shape,
                "size": lambda dim=None: shape if dim is None else shape[dim],
            }[name]
        self.refuse(f"uses a tensor's `{name}`")

    def index(self, x: Traced, index: Any) -> Any:
        """Adds dimensions, or slices the last."""
        *leading, last = entries = index if isinstance(index, tuple) else (index,)
        is_whole = [entry is None or entry is ... or entry == slice(None) for entry in entries]
        reaches_last = ... in leading or leading.count(slice(None)) == self.values(x).dim() - 1
        if not is_whole[-1] and isinstance(last, slice) and reaches_last:
            self._require_fixed(x, -1)
            is_whole[-1] = True
        if not all(is_whole):
            self.refuse("indexes a tensor")
        return self.apply(Tensor.__getitem__, x, index)

    def apply(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        operands = leaves((args, kwargs))
        traced = [x for x in operands if isinstance(x, Traced)]
        if not traced or kwargs.keys() & {"out", "rounding_mode"}:
            self.refuse(f"calls {op.__name__} in an unusual way")
        if op.__name__ in _ALONG_A_DIM:
            position = _ALONG_A_DIM[op.__name__]
            dim = args[position] if position < len(args) else kwargs.get("dim", 0)
            self._require_fixed(traced[0], dim)
        self.op_count += 1
        self.numbers += [float(x) for x in operands if isinstance(x, (int, float))]
        if dtype := kwargs.get("dtype"):
            self._require_usual(dtype)
        exact = {name: x for name, x in kwargs.items() if name != "dtype"}
        if op is F.rms_norm and _bound(op, args, kwargs)["eps"] is None:
            self.refuse("leaves the eps of rms_norm to torch")
        values = _call_on(self.values, op, args, exact)
        typed = _call_on(self._empty, op, args, kwargs)
        sources = frozenset().union(*(x._sources for x in traced))
        if isinstance(values, Tensor):
            return Traced(self, values, typed.dtype, sources)
        return tuple(Traced(self, x, y.dtype, sources) for x, y in zip(values, typed))

    def values(self, x: Any) -> Tensor:
        if not isinstance(x, Traced):
            self.refuse("answers with something else than a tensor")
        if x._values is None:
            self.refuse("does more than the formula")
        return x._values

    def require_unchanged(self, *tensors: Traced) -> None:
        if any(map(self.is_written, tensors)):
            self.refuse("writes to its input or its weight")

    def is_written(self, x: Traced) -> bool:
        return x._values is not None and x._values._version > x._version_then

    def dtype(self, x: Traced) -> torch.dtype:
        return x._dtype or self.refuse("depends on the dtype of its input")

    def computed_in(self, x: Traced) -> torch.dtype:
        """The dtype of the last arithmetic that led to `x`."""
        return x._computed_in or self.dtype(x)

    def sources(self, x: Traced) -> frozenset[int]:
        return x._sources

    def _empty(self, x: Traced) -> Tensor:
        """Torch itself says in which dtype an op answers. Without elements, it launches nothing."""
        shape = [0 if size == self.free else size for size in self.values(x).shape]
        return torch.zeros(shape, dtype=x._dtype, device=self.device or "cpu")

    def _cast(self, op: Callable[..., Any], x: Traced, /, *args: Any, **kwargs: Any) -> Traced:
        """Rounding to a dtype that the call has anyway is no part of a formula."""
        given = leaves((args, kwargs))
        if not all(isinstance(y, (Traced, torch.dtype)) or y == self.device for y in given):
            self.refuse("moves a tensor")
        self.minds_dtypes = True
        dtype = _call_on(self._scalar, op, (x, *args), kwargs).dtype
        self._require_usual(dtype)
        if dtype is x._dtype:
            return x
        result = Traced(self, self.values(x).clone(), dtype, x._sources)
        vars(result)["_computed_in"] = x._computed_in
        return result

    def _scalar(self, x: Traced) -> Tensor:
        return torch.empty(0, dtype=self.attribute(x, "dtype"), device=self.device or "cpu")

    def _require_usual(self, dtype: torch.dtype) -> None:
        if dtype not in self._dtypes:
            self.refuse(f"rounds to {dtype}")

    def _require_fixed(self, x: Traced, dim: int) -> None:
        if self.values(x).shape[dim] == self.free:
            self.refuse("depends on the size of its input")


def _call_on(convert: Callable[[Traced], Tensor], op: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_leaves(lambda x: convert(x) if isinstance(x, Traced) else x, (args, kwargs))
    return op(*args, **kwargs)


def _bound(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


@contextmanager
def trial_conditions() -> Iterator[None]:
    """A selective checkpoint or a profiler does not see a trial. amp's rules for dtypes apply."""
    with torch.inference_mode(False), _torch.disable_dispatch_modes():  # noqa: SIM117
        with warnings.catch_warnings(), _torch.DisableFuncTorch():
            warnings.simplefilter("ignore")
            yield


def agree(actual: Tensor, expected: Tensor, magnitude: Tensor | float = 1.0) -> bool:
    """To less than fp32 rounds by, which allows for a constant that is written to eight digits."""
    if actual.shape != expected.shape:
        return False
    return bool(((actual - expected).abs() <= 5e-8 * (expected.abs() + magnitude)).all())


def in_both_modes(module: nn.Module, prove: Callable[[], object]) -> None:
    """Calls `prove` with the module in training, and in evaluation."""
    training = module.training
    try:
        for mode in (True, False):
            module.training = mode
            prove()
    finally:
        module.training = training


def argument_names(module: nn.Module) -> list[str]:
    """Those of the class's `forward`, after `self`. A scripted module shows none."""
    if isinstance(module, torch.jit.ScriptModule):
        return []
    return list(inspect.signature(type(module).forward).parameters)[1:]
