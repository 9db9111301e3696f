"""`apex-adapt bench`."""

from __future__ import annotations

import argparse
import sys

import torch

import apex_adapt
from apex_adapt._bench.update import large, narrow, small
from apex_adapt.dispatch import FallbackError, ProfileError


def run(args: argparse.Namespace) -> int:
    try:
        apex_adapt.use_profile(args.profile)
        print(*apex_adapt.explain().splitlines()[:3], sep="\n")
    except (ProfileError, FallbackError) as error:
        print(error, file=sys.stderr)
        return 1
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads\n\n"
        "The update is unscale + clip + AdamW + zero_grad. Stock is GradScaler,\n"
        "clip_grad_norm_ and AdamW(fused=True). A column marked (x) is the speed as a\n"
        "multiple of stock's. Other load on the machine inflates it."
    )
    for benchmark in [small] if args.quick else [small, large, narrow]:
        print(f"\n{(benchmark.__doc__ or '').splitlines()[0]}")
        for row in benchmark():
            print(row, flush=True)
    return 0
