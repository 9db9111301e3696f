"""What torch's own ops would cost, and how a graph would capture them, if tensors were on a GPU."""

import re
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from apex_adapt import amp
from apex_adapt.dispatch import op_names, rules

_LAUNCHING = {*op_names(), "measure", "update"}.difference(rules.RULES)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_BLOCKING = {Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.new_tensor, torch.tensor}


def no_host_tensors():
    """The frontend reads a scalar freely if it `is_cpu`. Inside this block, none is."""
    return mock.patch.object(Tensor, "is_cpu", property(lambda tensor: False))


class _Transfers(TorchFunctionMode):
    """Sees the crossings between host and device that reach no aten op on a CPU."""

    def __init__(self, costs):
        super().__init__()
        self._costs, self._on_host = costs, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is Tensor.to and isinstance(args[1:] and args[1], str):  # "cpu", by name
            (self._costs.copies if kwargs.get("non_blocking") else self._costs.syncs).append("to")
            with torch._C._DisableTorchDispatch():
                self._on_host.append(function(*args, **kwargs))
            return self._on_host[-1]
        if function in _BLOCKING and not any(args[0] is copy for copy in self._on_host):
            self._costs.syncs.append(function.__name__)
        return function(*args, **kwargs)


class _Kernels(TorchDispatchMode):
    def __init__(self, costs):
        super().__init__()
        self._costs = costs

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if _READS_VALUES.intersection(op.tags):
            self._costs.syncs.append(op.name())
        elif op.namespace == "aten" and not (op.is_view or _TOUCHES_NO_DATA.search(op.name())):
            self._costs.torch_launches.append(op.name())
        return op(*args, **(kwargs or {}))


_TOUCHES_NO_DATA = re.compile("empty|promote_types")


class Costs:
    """Every aten op that touches data counts as a launch, and every read of a value as a sync."""

    def __init__(self, emulation):
        self._emulation, self._transfers = emulation, _Transfers(self)
        self.reset()

    def reset(self):
        self.torch_launches, self.copies, self.syncs = [], [], []
        self._emulation.machine.launches = self._emulation.cuda.waits = 0

    @contextmanager
    def counted(self):
        with no_host_tensors(), self._transfers, _Kernels(self):
            yield

    @property
    def launches(self):
        return self._emulation.machine.launches + len(self.torch_launches)

    @property
    def host_syncs(self):
        return self._emulation.cuda.waits + len(self.syncs)


class Graph(TorchDispatchMode):
    """Captures like a CUDA graph: nothing is changed, and a replay runs no frontend code.

    A kernel of ours is replayed with the very numbers and addresses that it was given.
    """

    def __init__(self, emulation, function):
        super().__init__()
        self._nodes = []
        kernels = emulation.backend._kernels
        recorders = {op: self._recorder(getattr(kernels, op)) for op in _LAUNCHING}
        recording = SimpleNamespace(**{**vars(kernels), **recorders})
        capturing = mock.patch.object(emulation.cuda, "capturing", True)
        with capturing, mock.patch.object(emulation.backend, "_kernels", recording), self:
            function()

    def replay(self):
        with torch.no_grad(), amp.disable_casts():
            for node in self._nodes:
                node()

    def _recorder(self, kernel):
        def record(*args):
            read = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
            assert not read, "the binding would read a tensor's value, which invalidates a capture"
            self._nodes.append(lambda: kernel(*args))

        return record

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert not _READS_VALUES.intersection(op.tags), f"{op} would invalidate the capture"
        if op.namespace != "aten" or op.is_view:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            self._nodes.append(lambda: op(*args, **kwargs))
            return kwargs.get("out", args[0]) if op._schema.returns else None
        result = op(*args, **kwargs)
        outputs = [leaf.data for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]

        def node():  # it also keeps the outputs' memory, as a graph's own pool does
            if "empty" not in op.name():
                fresh = [x for x in tree_leaves(op(*args, **kwargs)) if isinstance(x, Tensor)]
                torch._foreach_copy_(outputs, fresh)

        self._nodes.append(node)
        return result
