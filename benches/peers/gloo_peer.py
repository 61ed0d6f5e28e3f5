"""Times PyTorch's Gloo all-reduce and prints the medians as JSON. It joins torchrun, or spawns its ranks.

The sizes, the method and the output match the `collectives` example of fulmen-collectives.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

# Bytes in the buffer, and calls to time.
ALL_REDUCES = [(4 << 10, 1000), (1 << 20, 100), (64 << 20, 10)]


def median_ms(size: int, calls: int) -> float:
    values = torch.ones(size // 4, dtype=torch.float32)
    dist.all_reduce(values)
    assert bool((values == dist.get_world_size()).all()), "the sum of ones is the number of ranks"
    values.zero_()
    times: list[float] = []
    for _ in range(calls):
        start = time.perf_counter()
        dist.all_reduce(values)
        times.append(time.perf_counter() - start)
    return statistics.median_high(times) * 1e3


def run_rank(rank: int, ranks: int, store: str = "env://") -> None:
    torch.set_num_threads(1)  # As torchrun does, so that ranks do not fight over cores.
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    rows = [
        {"collective": "all_reduce", "bytes": size, "ranks": ranks, "ms": median_ms(size, calls)}
        for size, calls in ALL_REDUCES
    ]
    if rank == 0:
        print(json.dumps(rows))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    ranks: int = parser.parse_args().ranks
    if ranks < 1:
        parser.error(f"--ranks must be at least 1, not {ranks}")
    if "RANK" in os.environ:
        run_rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_rank, args=(ranks, (Path(folder) / "store").as_uri()), nprocs=ranks)


if __name__ == "__main__":
    main()
