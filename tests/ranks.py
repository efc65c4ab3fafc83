"""Real ranks, which meet through a file."""

import os
import pickle
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from bundlerec.parallel.network import LOOPBACK


def _rank(rank, size, folder, function, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, LOCAL_RANK=str(rank), CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    Path(folder, str(rank)).write_bytes(pickle.dumps(function(*arguments)))
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(size, function, *arguments):
    """What `function` returns on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(_rank, (size, folder, function, arguments), size, start_method="spawn")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]
