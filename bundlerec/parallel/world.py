"""The processes of a job. With one process every collective is a no-op."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from bundlerec.data.stream import share_of
from bundlerec.errors import UserError
from bundlerec.parallel.devices import choose_device, local_rank
from bundlerec.parallel.failures import failing_together
from bundlerec.parallel.network import LOOPBACK, interface_to_peers
from bundlerec.requests import Device

T = TypeVar("T")
# The others wait in a collective while rank 0 saves a model, which can be hundreds of gigabytes.
TIMEOUT_VARIABLE, TIMEOUT_SECONDS = "BUNDLEREC_TIMEOUT_SECONDS", 4 * 3600
_JOINS = itertools.count()


def launched() -> bool:
    """Whether torchrun, or a caller with its own process group, started this process."""
    return dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def timeout() -> timedelta:
    """How long a rank waits for the others, in every process group."""
    text = os.environ.get(TIMEOUT_VARIABLE) or str(TIMEOUT_SECONDS)
    if not (text.isdecimal() and 0 < int(text) < 10**8):
        raise UserError(f"{TIMEOUT_VARIABLE}={text}: expected a whole number of seconds")
    return timedelta(seconds=int(text))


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


def _start_group(backend: str) -> dist.Store | None:
    """Returns the store that the ranks of a launched job share."""
    if not launched():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return None
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout()))
    store.set_timeout(timeout())
    # torchrun's store outlives a group, and a restarted rank too.
    store = dist.PrefixStore(
        f"bundlerec/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_JOINS)}", store
    )
    os.environ.setdefault(
        "GLOO_SOCKET_IFNAME", interface_to_peers(store, os.environ["MASTER_ADDR"], rank, size)
    )
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout())
    return store


@contextmanager
def join_world(device_setting: Device, needs_group: bool = False, training: bool = False) -> Iterator[World]:
    """`needs_group` gives a lone process a group of one, which TorchRec and DeepSpeed require."""
    if not (launched() or needs_group):
        yield World(choose_device(device_setting, training))
        return

    device, owned = choose_device(device_setting, training), not dist.is_initialized()
    store = _start_group("nccl" if device.type == "cuda" else "gloo") if owned else None
    world = World(device, dist.get_rank(), dist.get_world_size(), local_rank())
    world.host_group = dist.new_group(backend="gloo", timeout=timeout())
    try:
        with ExitStack() as watching:
            if store is not None and world.size > 1:
                watching.enter_context(failing_together(store, world.rank))
            yield world
    except BaseException:
        if owned and device.type == "cuda":  # destroying an NCCL group waits for the other ranks
            dist.group.WORLD.abort()  # type: ignore[union-attr]
        raise
    finally:
        # A gloo thread that is still releasing a collective's tensors when Python exits aborts the process.
        # Only dropping the last reference to a group waits for its threads, and libraries keep theirs. So
        # a job's last collectives run on this private group.
        dist.destroy_process_group(None if owned else world.host_group)
        world.host_group = None
