"""Run a function in each of several gloo processes."""

import os
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")
dist = torch.distributed

TIMEOUT = timedelta(minutes=2)


def run_ranks(function, size, folder):
    """Call `function(rank, folder)` on each rank, and raise if any of them fails."""
    torch.multiprocessing.spawn(_run_rank, args=(function, size, folder), nprocs=size)


def _run_rank(rank, function, size, folder):
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    function(rank, folder)
    store.set(f"done {rank}", "")
    store.wait([f"done {each}" for each in range(size)], TIMEOUT)
    # gloo's threads can outlive `destroy_process_group`, and abort the process if they free a
    # tensor while Python shuts down (pytorch#179291).
    os._exit(0)
