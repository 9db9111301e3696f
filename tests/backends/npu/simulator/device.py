"""Gives values to the ops that torch_npu launches.

Each op runs twice. torch_npu's own code checks it, allocates its results and logs its launches.
Then the results are filled in from a run on the host, through the memory that both can reach.
"""

import ctypes
from collections import Counter
from contextlib import contextmanager

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import batch_norm_kernels, collectives, grouped_kernels, kernels, layer_kernels  # noqa: F401
from .kernels import leaves

_MADE_OF_OPS = {  # What these run is simulated.
    "apex_adapt": torch._C.DispatchKey.CompositeExplicitAutograd,
    "fsdp": torch._C.DispatchKey.PrivateUse1,
}
_MOVES = {"copy_", "_to_copy", "clone", "fill_", "full", "new_full", "stack", "cat"}
_READS = {"copy_", "_to_copy", "_local_scalar_dense", "equal"}
_OVERWRITE = {
    "copy_",
    "fill_",
    "zero_",
    "_foreach_copy_",
    "_foreach_zero_",
    "zeros_like",
    "new_zeros",
}
_COMPUTE_NOTHING = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_"),
    *("_local_scalar_dense", "is_set_to", "is_pinned", "_has_compatible_shallow_copy_type"),
    *("_unsafe_view", "get_npu_format", "get_storage_size", "npu_change_data_ptr", "record_stream"),
}


class Log(list):
    """The runtime's lines, such as `kernel aclnnMul`, and the ops that caused them."""

    def __init__(self):
        self.ops = set()
        self.traffic = Counter()  # the bytes that each op reads and writes

    @property
    def launches(self):
        """Kernels and copies. A copy to the host is counted as the sync that it needs."""
        work = [line for line in self if line.startswith(("kernel", "copy"))]
        return [line.split()[1] for line in work if line != "copy to_host"]

    @property
    def syncs(self):
        return sum(line.startswith("sync") for line in self)


class SimulatedDevice(TorchDispatchMode):
    def __init__(self, runtime, first_generation):
        super().__init__()
        self.first_generation = first_generation
        self.overflowed = False  # the sticky float-status register
        self._runtime = runtime
        self._logs = []

    def take_over(self):
        """For the rest of the process. torch prints a tensor outside any mode, hence the patch."""
        self.__enter__()
        show = torch.Tensor.__repr__
        torch.Tensor.__repr__ = lambda x, **how: show(x.cpu() if _is_on_npu(x) else x, **how)

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the wrapper would slow every op

    @contextmanager
    def recording(self, log=None):
        self._drain()
        self._logs.append(Log() if log is None else log)
        try:
            yield self._logs[-1]
        finally:
            self._drain()
            self._logs.pop()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if FakeTensor in types:
            return op(*args, **(kwargs or {}))
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A wrapper, such as a DTensor, has no memory. It unwraps itself.
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.namespace in _MADE_OF_OPS and any(map(_is_on_npu, leaves(*args))):
            with torch.overrides.enable_reentrant_dispatch(), torch.no_grad(), self:
                return op._op_dk(_MADE_OF_OPS[op.namespace], *args, **kwargs)
        computes = not (op.is_view or name in _COMPUTE_NOTHING)
        if not (computes and any(map(_is_on_npu, leaves(*args, *kwargs.values())))):
            return op(*args, **kwargs)
        if op.namespace == "c10d":
            return self._run_collective(op, _by_name(op, args, kwargs))

        self._drain()
        given = _by_name(op, args, kwargs)
        kernels.check_limits(self, name, given)
        written = {a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write}
        written |= kernels.UNDECLARED_WRITES.get(name, set())
        # Written tensors are copied first, since torch_npu may pass unset values through them.
        host = {key: _to_host(value, copy=key in written) for key, value in given.items()}
        values = kernels.run(self, op, host)
        result = op(*args, **kwargs)
        kernels.check_dtypes(self, name, result)
        if "copy to_host" in self._drain(op) and name not in _READS | kernels.READ_BACK:
            raise AssertionError(f"{op} fell back to the CPU")
        self.count_traffic(name, _traffic(name, given, written, result))

        pairs = [(given[key], host[key]) for key in written if key in given]
        if not op._schema.is_mutable:
            pairs.append((result, values))
        casts = len({x.dtype for x in leaves(*host.values(), values) if torch.is_tensor(x)}) > 1
        for targets, sources in pairs:
            for target, source in zip(leaves(targets), leaves(sources)):
                if torch.is_tensor(target) and torch.is_tensor(source) and target.numel():
                    self._store(target, source, computed=casts or name not in _MOVES)
        return result

    def _run_collective(self, op, given):
        """It is complete on return, so a missing wait for its work does not show."""
        host = {key: _to_host(value, copy=True) for key, value in given.items()}
        collectives.run_on_host(op, host)
        result = op(**given)
        # An output comes before the input, and may be a part of it.
        for target, source in reversed(list(zip(leaves(*given.values()), leaves(*host.values())))):
            if torch.is_tensor(target):
                _to_host(target).copy_(source)
        return result

    def _store(self, target, value, computed):
        value = value.to(target.dtype).reshape(target.shape)
        if computed and not target.is_cpu and self.saturates() and not value.isfinite().all():
            self.overflowed = True
            value = value.nan_to_num(nan=torch.finfo(value.dtype).max)
        _to_host(target).copy_(value)

    def count_traffic(self, name, size):
        for log in self._logs:
            log.traffic[name] += size

    def note_launch(self, name):
        self._runtime.note(b"kernel", name.encode())

    def saturates(self):
        return not torch.npu.utils.is_support_inf_nan()

    def _drain(self, op=None):
        lines = self._runtime.take_log().decode().splitlines()
        for log in self._logs:
            log.extend(lines)
            log.ops.update([op] if op and lines else [])
        return lines


def _traffic(name, given, written, result):
    """The least that an op moves: each input once, and each output once."""
    overwritten = {"out", "self"} if name in _OVERWRITE else {"out"}
    inputs = [x for key, x in given.items() if key not in overwritten]
    outputs = [given[key] for key in written if key in given] or result
    tensors = (x for x in leaves(inputs, outputs) if torch.is_tensor(x) and _is_on_npu(x))
    return sum(x.numel() * x.element_size() for x in tensors)


def _is_on_npu(value):
    device = value.device if torch.is_tensor(value) else value
    return isinstance(device, torch.device) and device.type == "npu"


def _by_name(op, args, kwargs):
    return {**dict(zip((argument.name for argument in op._schema.arguments), args)), **kwargs}


def _to_host(x, copy=False):
    """A private format is modelled by its size alone: the elements lie at the storage's start."""
    if isinstance(x, list):
        return [_to_host(item, copy) for item in x]
    if not torch.is_tensor(x):
        return torch.device("cpu") if _is_on_npu(x) else x
    if _is_on_npu(x) and x.numel() == 0:
        x = torch.empty(x.shape, dtype=x.dtype)
    elif _is_on_npu(x):
        storage = x.untyped_storage()
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        flat = torch.frombuffer(memory, dtype=x.dtype, count=len(memory) // x.element_size())
        x = flat.as_strided(x.shape, x.stride(), x.storage_offset())
    return x.clone() if copy else x
