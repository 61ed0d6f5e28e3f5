#!/usr/bin/env python3
"""Times SmolLM2-135M on random tokens under PyTorch's FSDP2 or DDP, and prints one JSON line.

fsdp_peer.py [--wrapper fsdp2|ddp] [--ranks N] [--context N] [--steps N]
"""

import argparse
import json
import os
import resource
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

GLOBAL_BATCH = 4
WARMUP = 2


def train(rank: int, args: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // args.ranks))
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=args.ranks)
    net = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    net.config.use_cache = False
    if args.wrapper == "fsdp2":
        mesh = init_device_mesh("cpu", (args.ranks,))
        for part in [*net.model.layers, net]:
            fully_shard(part, mesh=mesh)
    else:
        net = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(net.train().parameters(), 5e-5, fused=True)

    times = []
    for _ in range(WARMUP + args.steps):
        start = time.perf_counter()
        tokens = torch.randint(32_000, (GLOBAL_BATCH // args.ranks, args.context + 1))
        F.cross_entropy(net(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)

    peaks = [0] * args.ranks
    dist.all_gather_object(peaks, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    if rank == 0:
        milliseconds = round(statistics.median(times[WARMUP:]) * 1e3)
        print(json.dumps({"ms_per_step": milliseconds, "peak_rss_mib": peaks, "torch": torch.__version__}))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--wrapper", choices=["fsdp2", "ddp"], default="fsdp2")
    parser.add_argument("--ranks", type=int, default=2, help="processes sharing the batch and the cores")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--steps", type=int, default=5, help="timed steps")
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (args, f"{folder}/store"), args.ranks)


if __name__ == "__main__":
    main()
