"""A language model's head and its cross entropy, as one `linear_cross_entropy`.

The model's own `forward` runs, and so do the head's hooks and wrappers. Meanwhile the head answers
with logits that have no values yet, which the model's own loss function passes to `cross_entropy`.
"""

from __future__ import annotations

import warnings
from contextlib import contextmanager
from typing import Any, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ... import _torch
from ...amp._nested import map_leaves
from .._arguments import autocast_dtype, is_transformed
from ._held_weight import HeldWeight
from ._lazy import in_memory
from ._logits import LazyProjection, Logits, Projection, modes
from ._proofs import Unproven
from ._steps import Formula
from ._swap import Fused, Swap, is_ordinary
from ._trial import argument_names

_LABEL_NAMES = ("labels", "targets")
_NOT_FUSED = "The loss is not fused, and all the logits are made"


class Deferral:
    """One call of a model, during which its head defers the logits."""

    def __init__(self, path: list[Any], is_compiled: bool) -> None:
        """`path` leads from the model to its head."""
        self.is_compiled = is_compiled
        self.modes = modes(is_compiled)
        self.projections: list[Projection] = []
        self.held = None if is_compiled else HeldWeight.of(path, self.projections)
        self.obstacle: str | None = None

    def defer(self, hidden: Any, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """The logits, or None if they cannot be deferred."""
        # If only a part of the call is compiled, its graph would have to return the logits.
        return (self._project if self.is_compiled else self._project_eagerly)(hidden, weight, bias)

    def _project(self, hidden: Any, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if isinstance(hidden, Tensor) and hidden.dtype.itemsize > weight.dtype.itemsize:
            hidden = hidden.to(weight.dtype)  # In amp's 16-bit model, an fp32 tensor yields.
        operands = [x for x in (hidden, weight, bias) if x is not None]
        if not all(map(is_ordinary, operands)) or not _fit(*operands):
            self.obstacle = "the head was not called on plain tensors of one dtype and device"
            return None
        if modes(self.is_compiled) != self.modes:
            self.obstacle = "the head was called in a checkpoint, or in another grad mode"
            return None
        projection = (Projection if self.is_compiled else LazyProjection)(hidden, self.modes)
        self.projections.append(projection)
        # The formula is that of this moment. The compiler drops a copy that it does not need.
        weight = weight.clone() if self.held is None else self.held.hold(weight)
        bias = None if bias is None else bias.clone()
        return projection.logits(Formula(hidden.clone(), weight, bias))

    _project_eagerly = _torch.disable_dynamo(_project)

    def aliases(self) -> int:
        """How many aliases of the head's weight the model has taken."""
        return 0 if self.held is None else self.held.aliases

    def close(self) -> None:
        self.held = None
        for projection in self.projections:
            projection.close()
            self.obstacle = self.obstacle or projection.use
        if self.obstacle:
            _warn_of_logits(self.obstacle)


class Head(Fused):
    _part = "head"
    _facts = ("_deferral",)
    _deferral: Deferral | None = None

    def _fused_forward(self: Any, input: Tensor) -> Any:
        deferral = self._deferral
        if deferral is None:
            return self._own_forward(input)
        if F.linear is not _torch.nn_bindings.linear:
            deferral.obstacle = "F.linear has been replaced"
            return self._own_forward(input)
        logits = deferral.defer(input, self.weight, self.bias)
        return self._own_forward(input) if logits is None else logits


class WrittenHead(Head):
    """A subclass of `nn.Linear` with code of its own. That runs, and its `F.linear` is deferred."""

    def _fused_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        deferral = self._deferral
        if deferral is None:
            return self._own_forward(*args, **kwargs)
        with _Deferring(deferral, self.out_features):
            logits = self._own_forward(*args, **kwargs)
        if not deferral.projections:
            deferral.obstacle = deferral.obstacle or "the head does not make them with F.linear"
        return logits


class _Deferring(TorchFunctionMode):
    def __init__(self, deferral: Deferral, classes: int) -> None:
        super().__init__()
        self._deferral, self._classes = deferral, classes
        self._aliases = deferral.aliases()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        logits = self._deferred(*args) if func is _torch.nn_bindings.linear and not kwargs else None
        return func(*args, **kwargs or {}) if logits is None else logits

    def _deferred(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        classes = (self._classes,)
        if weight.shape[:-1] != classes or (bias is not None and bias.shape != classes):
            return None
        if self._deferral.aliases() != self._aliases:
            # It may write again before backward, which must then see that and not a copy.
            self._deferral.obstacle = "the head takes an alias of its weight"
            return None
        return self._deferral.defer(hidden, weight, bias)


class LanguageModel(Fused):
    _part = "loss"
    _facts = ("_head_name", "_labels_name", "_labels_position", "_skips_logits")
    _head_name: str
    _labels_name: str
    _labels_position: int
    _skips_logits: bool | None = None

    def _fused_forward(
        self: Any, *args: Any, skip_logits: bool | None = None, **kwargs: Any
    ) -> Any:
        position = self._labels_position
        labels = args[position] if position < len(args) else kwargs.get(self._labels_name)
        if labels is None and skip_logits:
            raise ValueError(f"skip_logits=True needs {self._labels_name}, or nothing is computed")
        if skip_logits is None:
            skip_logits = self.training if self._skips_logits is None else self._skips_logits
        if labels is None or not skip_logits:
            return self._own_forward(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() and not _compiler_traces_logits():
            return self._own_forward(*args, **kwargs)
        path = _path_to(self, self._head_name)
        head = path[-1]
        if not isinstance(head, Head):
            _warn_of_logits(
                f"{self._head_name} was replaced or wrapped after fuse_layers; "
                "if it is an nn.Linear, fuse it again"
            )
            return self._own_forward(*args, **kwargs)
        outer = head._deferral
        try:
            # A graph break anywhere in a `try` makes all of it run eagerly, this line too.
            deferral = Deferral([self, *path], torch.compiler.is_dynamo_compiling())
            head._deferral = deferral
            output = map_leaves(_as_output, self._own_forward(*args, **kwargs))
        finally:
            head._deferral = outer
        deferral.close()
        return output


@contextmanager
def skipping_logits(model: nn.Module, skip: bool) -> Iterator[None]:
    """Sets the default of `skip_logits` for a trainer, which makes the model's calls itself."""
    defaults = {m: m._skips_logits for m in model.modules() if isinstance(m, LanguageModel)}
    for module in defaults:
        module._skips_logits = skip
    try:
        yield
    finally:
        for module, default in defaults.items():
            module._skips_logits = default


def _as_output(leaf: Any) -> Any:
    """What the model's caller gets: nothing, if the logits only served a fused loss."""
    if not isinstance(leaf, Logits) or leaf._projection is None:
        return in_memory(leaf)
    projection = leaf._projection
    if not projection.has_loss and not projection.is_needed():
        projection.need("the model returns them without passing them to cross_entropy")
    return projection.output(leaf) if projection.is_needed() else None


def _fit(hidden: Tensor, weight: Tensor, *bias: Tensor) -> bool:
    """Whether `F.linear` would take them, and no tracer has to see it do so."""
    if not torch.compiler.is_dynamo_compiling() and _is_traced(hidden):
        return False
    dtypes = [autocast_dtype(x) or x.dtype for x in (hidden, weight, *bias)]
    return (
        hidden.is_floating_point()
        and hidden.shape[-1:] == weight.shape[1:]
        and all(dtype is dtypes[0] for dtype in dtypes)
        and all(x.device == hidden.device for x in (weight, *bias))
    )


def _is_traced(x: Tensor) -> bool:
    return _torch.is_making_fx() or is_transformed(x)


def _warn_of_logits(reason: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"{_NOT_FUSED}: {reason}", stacklevel=2)


@_torch.assume_constant_result
def _compiler_traces_logits() -> bool:
    if torch.__version__ < "2.8":
        warnings.warn(f"{_NOT_FUSED}: compiling it needs torch 2.8", stacklevel=2)
    return torch.__version__ >= "2.8"


def _path_to(module: nn.Module, name: str) -> list[Any]:
    path = []
    for part in name.split("."):
        module = getattr(module, part)
        path.append(module)
    return path


def name_of_head(module: Any) -> str | None:
    """The name of the submodule that makes logits, if `module` also takes their labels."""
    if hasattr(type(module), "get_output_embeddings"):
        head = module.get_output_embeddings()
    else:
        head = module._modules.get("lm_head")
    if head is None or not set(argument_names(module)) & set(_LABEL_NAMES):
        return None
    if isinstance(head, nn.Embedding):
        head = _only_linear(module, head.embedding_dim, head.num_embeddings) or head
    return next((name for name, child in module.named_modules() if child is head), None)


def _only_linear(module: nn.Module, inputs: int, outputs: int) -> nn.Module | None:
    """A wrong guess at the head would change no result: its logits would be made, as any are."""
    linears = [child for child in module.modules() if isinstance(child, nn.Linear)]
    found = [each for each in linears if (each.in_features, each.out_features) == (inputs, outputs)]
    return found[0] if len(found) == 1 else None


def find_loss(module: nn.Module) -> list[Swap]:
    name = name_of_head(module)
    if name is None:
        return []
    head = module.get_submodule(name)
    is_linear = type(head).forward is nn.Linear.forward
    if not (is_linear or isinstance(head, (Head, nn.Linear))):
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise Unproven(f"has a head that is a {kind}, and may do more than an nn.Linear")
    arguments = argument_names(module)
    labels = next(argument for argument in arguments if argument in _LABEL_NAMES)
    facts = {
        "_head_name": name,
        "_labels_name": labels,
        "_labels_position": arguments.index(labels),
    }
    mixin = Head if is_linear else WrittenHead
    return [Swap(head, mixin, {"_deferral": None}), Swap(module, LanguageModel, facts)]
