"""Finds the sets of dimensions of a model's tensors that can be reordered together.

Reorder a layer's output channels, and each op that commutes with that reordering hands it on. The
layers that consume those channels undo it, if their input channels are reordered alike. So the
model's function is unchanged if every op between the layers commutes. Only the ops listed here are
taken to: any other pins the channels that it touches, as the model's inputs and outputs do.
"""

from __future__ import annotations

import copy
import inspect
import operator
import warnings
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, combinations
from typing import Any, Callable, Iterator, NamedTuple, Optional, Tuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .. import layers
from ..amp._calls import is_wrapper
from ..amp._nested import leaves

# The dimension of the channels, from the end, so that it holds with and without a batch.
_MIXING = {nn.Linear: -1, nn.Conv1d: -2, nn.Conv2d: -3, nn.Conv3d: -4}
_ROW_NORMS = (nn.LayerNorm, nn.RMSNorm, layers.FusedLayerNorm, layers.FusedRMSNorm)
_PER_CHANNEL: dict[object, int] = {
    **dict.fromkeys(_ROW_NORMS, -1),
    **dict.fromkeys((nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d), -2),
    **dict.fromkeys((nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d), -3),
    **dict.fromkeys((F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d), -3),
    **dict.fromkeys((nn.BatchNorm3d, nn.MaxPool3d, nn.AvgPool3d, nn.AdaptiveAvgPool3d), -4),
}
_ELEMENTWISE = {
    *(nn.Identity, nn.Dropout, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Sigmoid, nn.Tanh, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh, nn.Softplus),
    *(F.dropout, F.relu, F.relu6, F.leaky_relu, F.elu, F.gelu, F.silu, F.mish, F.hardswish),
    *(torch.relu, torch.sigmoid, torch.tanh, torch.add, torch.sub, torch.mul),
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.neg),
    *("relu", "sigmoid", "tanh", "add", "sub", "mul", "contiguous"),
}
_MOST_OPTIONAL_ARGUMENTS = 4


class Untraceable(Exception):
    """The model's `forward` has no graph that could be relied on."""


class Dimension(NamedTuple):
    tensor: Tensor
    dim: int


# A tensor's id and a dimension. None stands for all that is pinned.
_Key = Optional[Tuple[int, int]]


class _Value(NamedTuple):
    """A value of the graph, whose dimension `axis` is in the order of the set of `key`."""

    key: _Key
    axis: int


def reorderable_sets(model: nn.Module) -> list[list[Dimension]]:
    """They hold in both modes, and whichever optional arguments `forward` is given."""
    sets = _Sets(model)
    for graph in _graphs(model, sets):
        values: dict[fx.Node, _Value | None] = {}
        for node in graph.nodes:
            inputs = [values[source] for source in node.all_input_nodes]
            values[node] = _follow(node, inputs, model, sets)
    before = len(sets.unpinned())
    others = {module: name for module in model.modules() if (name := _other_method(module))}
    for module in others:
        sets.pin(*_tensors_of(module))
    if len(sets.unpinned()) < before:
        methods = sorted({f"{type(module).__name__}.{name}" for module, name in others.items()})
        warnings.warn(
            f"some channels keep their order, since {', '.join(methods)} might take or return "
            "them. To reorder a block that only its forward enters, call permute_channels on it.",
            stacklevel=4,
        )
    return sets.unpinned()


def _other_method(module: nn.Module) -> str | None:
    """A public way into a user's module besides `forward`. To trace it would be to run it."""
    for kind in type(module).__mro__:
        if not kind.__module__.startswith(("torch.", "apex_adapt.", "builtins", "typing")):
            for name, member in vars(kind).items():
                is_own = not (name.startswith("_") or hasattr(nn.Module, name))
                if is_own and name != "reset_parameters" and inspect.isroutine(member):
                    return name
    return None


class _Sets:
    """A union-find over the dimensions of a model's parameters and buffers."""

    def __init__(self, model: nn.Module) -> None:
        self._tensors = {id(x): x for x in _tensors_of(model)}
        self._parents: dict[_Key, _Key] = {}
        owners: dict[int, Tensor] = {}
        for tensor in self._tensors.values():
            other = owners.setdefault(tensor.data_ptr(), tensor)
            if other is not tensor:  # two tensors over one memory would be reordered twice
                self.pin(tensor, other)

    def join(self, *keys: _Key) -> None:
        first, *others = map(self._root, keys)
        for root in others:
            self._parents[root] = first

    def pin(self, *tensors: Tensor) -> None:
        known = [x for x in tensors if id(x) in self._tensors]
        self.join(None, *((id(x), dim) for x in known for dim in range(x.dim())))

    def unpinned(self) -> list[list[Dimension]]:
        members = defaultdict(list)
        for key in filter(None, list(self._parents)):
            members[self._root(key)].append(Dimension(self._tensors[key[0]], key[1]))
        members.pop(self._root(None), None)
        # Sizes that differ mean that a single channel was broadcast.
        return [each for each in members.values() if len({x.shape[d] for x, d in each}) == 1]

    def _root(self, key: _Key) -> _Key:
        while self._parents.setdefault(key, key) != key:
            key = self._parents[key]
        return key


def _follow(
    node: fx.Node, inputs: list[_Value | None], model: nn.Module, sets: _Sets
) -> _Value | None:
    """Joins what `node` ties together, and returns its value, or None if that is pinned."""
    module = model.get_submodule(str(node.target)) if node.op == "call_module" else None
    kind: Any = node.target if node.op in ("call_function", "call_method") else _plain_type(module)
    keys = [value.key if value else None for value in inputs]
    axes = {value.axis if value else None for value in inputs}
    own = [] if module is None else [x for x in _tensors_of(module) if x.dim()]

    if kind in _MIXING and getattr(module, "groups", 1) == 1:
        assert module is not None
        sets.join((id(module.weight), 1), *keys)
        if axes != {_MIXING[kind]}:
            sets.join(None, *keys)
        outputs = [(id(x), 0) for x in (module.weight, module.bias) if x is not None]
        sets.join(*outputs)
        return _Value(outputs[0], _MIXING[kind])
    commutes = kind in _ELEMENTWISE or axes == {_channel_axis(kind, module)}
    if commutes and len(axes) == 1 and None not in axes:
        sets.join(*keys, *((id(x), 0) for x in own))
        return inputs[0]

    sets.join(None, *keys)
    sets.pin(*own)
    if node.op == "get_attr":
        path, _, name = str(node.target).rpartition(".")
        read = getattr(model.get_submodule(path), name, None)
        sets.pin(*(_tensors_of(read) if isinstance(read, nn.Module) else [read]))
    return None


def _channel_axis(kind: Any, module: Any) -> int | None:
    """Of an op that treats every channel alike, but for its own tensors' entries."""
    if kind in _MIXING:
        depthwise = module.groups == module.in_channels == module.out_channels
        return _MIXING[kind] if depthwise else None
    if kind in _ROW_NORMS and len(module.normalized_shape) != 1:
        return None
    return None if getattr(module, "return_indices", False) else _PER_CHANNEL.get(kind)


def _plain_type(module: nn.Module | None) -> type | None:
    """A module's type, or None if a user's hook or a replaced `forward` may change what it does."""
    if module is None or ("forward" in vars(module) and not is_wrapper(module.forward)):
        return None
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    harmless = all(getattr(x, "__module__", "").startswith("apex_adapt.amp.") for x in hooks)
    return type(module) if harmless else None


def _tensors_of(module: nn.Module) -> Iterator[Tensor]:
    """Without the pruner's own buffers, which follow their weights."""
    named = chain(module.named_parameters(), module.named_buffers())
    return (x for name, x in named if not name.endswith(("_mma_mask", "_mma_pruned_p")))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        ours = type(m).__module__.startswith("apex_adapt.")
        return ours or super().is_leaf_module(m, module_qualified_name)


class _PinDirectUses(TorchFunctionMode):
    """Sees tensors that `forward` reaches past the tracer, as through `self.parameters()`."""

    def __init__(self, sets: _Sets) -> None:
        super().__init__()
        self._sets = sets

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._sets.pin(*(x for x in leaves((args, kwargs)) if isinstance(x, Tensor)))
        return func(*args, **kwargs or {})


def _graphs(model: nn.Module, sets: _Sets) -> list[fx.Graph]:
    """A tracer takes one side of `if self.training` and of `if mask is None`, so each is traced."""
    arguments = inspect.signature(type(model).forward).parameters.values()
    optional = [(x.name, x.default) for x in arguments if x.default is not x.empty]
    if len(optional) > _MOST_OPTIONAL_ARGUMENTS:
        raise Untraceable(f"forward has more than {_MOST_OPTIONAL_ARGUMENTS} optional arguments")
    choices = [c for count in range(len(optional) + 1) for c in combinations(optional, count)]
    required = [x.name for x in arguments if x.default is x.empty][1:]
    modes = {module: module.training for module in model.modules()}
    graphs = []

    def trace(fixed: dict[str, Any]) -> None:
        root = copy.copy(model)  # The tracer leaves the graph's constants on it.
        with _PinDirectUses(sets), _without_tests_of_type(model):
            graphs.append(_Tracer().trace(root, fixed))

    try:
        for mode in (modes, dict.fromkeys(modes, True), dict.fromkeys(modes, False)):
            _set_modes(mode)
            for left_out in choices:
                trace(dict(left_out))
            for name in required:
                with suppress(TypeError, AttributeError):  # so it cannot be None
                    trace({name: None})
    except Exception as error:
        raise Untraceable(f"torch.fx cannot trace it: {error}") from error
    finally:
        _set_modes(modes)
    return graphs


@contextmanager
def _without_tests_of_type(model: nn.Module) -> Iterator[None]:
    """A traced value is no tensor, so such a test would send the tracer down the wrong side."""

    def refusing(test: Callable[..., bool]) -> Callable[..., bool]:
        def checked(value: Any, *types: Any) -> bool:
            if isinstance(value, fx.Proxy):
                raise Untraceable("forward tests the type of a value that it computes or is given")
            return test(value, *types)

        return checked

    traced = (x for x in model.modules() if x is model or not _Tracer().is_leaf_module(x, ""))
    forwards = (inspect.unwrap(type(module).forward) for module in traced)
    scopes = {id(x.__globals__): x.__globals__ for x in forwards if inspect.isfunction(x)}
    with ExitStack() as stack:
        stack.callback(setattr, torch, "is_tensor", torch.is_tensor)
        vars(torch)["is_tensor"] = refusing(torch.is_tensor)
        for scope in scopes.values():
            if not scope["__name__"].startswith("torch.") and "isinstance" not in scope:
                scope["isinstance"] = refusing(isinstance)
                stack.callback(scope.pop, "isinstance")
        yield


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    for module, training in modes.items():
        module.training = training
