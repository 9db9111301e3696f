"""Moves the data of hccl's collectives, through a gloo group of the same ranks."""

from datetime import timedelta
from functools import lru_cache

import torch
import torch.distributed as dist

from .kernels import leaves

_PATIENCE = timedelta(minutes=2)


def run_on_host(op, arguments):
    """`arguments` are those of a c10d op by name, with its tensors on the host."""
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    result = op(**{**arguments, "process_group": _gloo_twin(group).boxed()})
    work = leaves(result)[-1]
    if work is not None:
        dist.Work.unbox(work).wait()


@lru_cache(maxsize=None)
def _gloo_twin(group):
    store = dist.PrefixStore("simulated", dist.distributed_c10d._get_process_group_store(group))
    place = (store, group.rank(), group.size())
    twin, kind = dist.ProcessGroup(*place), dist.ProcessGroup.BackendType.GLOO
    twin._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(*place, _PATIENCE))
    return twin
