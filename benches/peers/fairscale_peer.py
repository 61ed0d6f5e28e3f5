"""Times fairscale's OSS on 50 million parameters and prints one JSON line.

The model, the batch and the output match the `sharded` program of fulmen-benches.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim.oss import OSS
from torch import nn

LAYERS, WIDTH, GLOBAL_BATCH, WARMUP = 12, 2048, 64, 2


def run_rank(rank: int, args: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // args.ranks))
    torch.manual_seed(rank)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=args.ranks)
    layers = nn.Sequential(*(part for _ in range(LAYERS) for part in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))
    optimizer = OSS(layers.parameters(), torch.optim.Adam, lr=1e-4, fused=True)
    if args.wrapper == "sharded":
        model = ShardedDataParallel(layers, optimizer)
    else:
        model = nn.parallel.DistributedDataParallel(layers, gradient_as_bucket_view=True)

    marks: list[float] = []
    for _ in range(WARMUP + args.steps):
        x = torch.rand(GLOBAL_BATCH // args.ranks, WIDTH)
        model.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        marks.append(time.perf_counter())

    peaks = [0] * args.ranks
    dist.all_gather_object(peaks, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    if rank == 0:
        report = {
            "strategy": f"fairscale OSS with {type(model).__name__}",
            "ranks": args.ranks,
            "ms_per_step": (marks[-1] - marks[WARMUP - 1]) / args.steps * 1e3,
            "peak_rss_mib": peaks,
            "last_loss": loss.item(),
        }
        print(json.dumps(report))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--wrapper", choices=["sharded", "ddp"], default="sharded", help="what reduces")
    args = parser.parse_args()
    if not 1 <= args.ranks <= GLOBAL_BATCH or args.steps < 1:
        parser.error(f"give 1 to {GLOBAL_BATCH} ranks and at least 1 step, not {args.ranks} and {args.steps}")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_rank, args=(args, (Path(folder) / "store").as_uri()), nprocs=args.ranks)


if __name__ == "__main__":
    main()
