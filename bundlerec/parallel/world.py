"""The processes of a job. With one process every collective is a no-op."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from bundlerec.data.stream import share_of
from bundlerec.errors import UserError

T = TypeVar("T")
Device = Literal["auto", "cpu", "cuda"]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def launched() -> bool:
    """Whether torchrun, or a caller with its own process group, started this process."""
    return dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def choose_device(setting: Device) -> torch.device:
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("device=cuda, but torch sees no GPU here")
    if _local_rank() >= (gpus := torch.cuda.device_count()):
        raise UserError(f"this node has {gpus} GPUs and more ranks: lower --nproc-per-node or set device=cpu")
    torch.cuda.set_device(_local_rank())
    return torch.device("cuda", _local_rank())


@dataclass
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    host_group: Any = None  # gloo, and lent to no library: see `join_world`

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, ids: np.ndarray) -> np.ndarray:
        """This rank's part, as TorchRec splits rows."""
        mine = share_of(len(ids), self.rank, self.size)
        return ids[mine.start : mine.stop]

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.host_group if tensor.is_cpu else None)
        return tensor

    def mean(self, tensor: Tensor) -> Tensor:
        return self.sum(tensor).div_(self.size) if self.size > 1 else tensor

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor([int(flag)])))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        values = [value] * self.size if self.is_main else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self.host_group)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for every rank to finish the block. A user's mistake on one rank is raised on all."""
        failure: UserError | OSError | None = None
        try:
            yield
        except (UserError, OSError) as error:
            failure = error
        for problem in self.gather(failure):
            if problem is not None:
                raise problem

    def on_main(self, action: Callable[[], T]) -> T:
        """Run on rank 0 alone, and hand its result or its error to all."""
        with self.together():
            result: Any = action() if self.is_main else None
        return self.gather(result)[0]


@contextmanager
def join_world(device_setting: Device, needs_group: bool = False) -> Iterator[World]:
    """`needs_group` gives a lone process a group of one, which TorchRec and DeepSpeed require."""
    device = choose_device(device_setting)
    if not (launched() or needs_group):
        yield World(device)
        return

    owned = not dist.is_initialized()
    if owned:
        backend = "nccl" if device.type == "cuda" else "gloo"
        if launched():
            dist.init_process_group(backend)
        else:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    world = World(
        device, dist.get_rank(), dist.get_world_size(), _local_rank(), dist.new_group(backend="gloo")
    )
    try:
        yield world
    finally:
        # A gloo thread that is still releasing a collective's tensors when Python exits aborts the process.
        # Only dropping the last reference to a group waits for its threads, and libraries keep theirs. So
        # a job's last collectives run on this private group.
        dist.destroy_process_group(None if owned else world.host_group)
        world.host_group = None
