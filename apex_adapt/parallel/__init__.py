"""Training on many devices, over `torch.distributed`. docs/parallel.md compares the schemes."""

from ._ddp import DistributedDataParallel
from ._distributed_fused import DistributedFusedAdam, DistributedFusedLAMB, sharded
from ._group import create_syncbn_process_group, init_process_group
from ._halo import HaloExchangerAllGather, HaloExchangerSendRecv
from ._larc import LARC
from ._reducer import Reducer, flat_dist_call
from ._sync_batchnorm import SyncBatchNorm, convert_syncbn_model

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "DistributedFusedAdam",
    "DistributedFusedLAMB",
    "HaloExchangerAllGather",
    "HaloExchangerSendRecv",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
    "flat_dist_call",
    "init_process_group",
    "sharded",
]
