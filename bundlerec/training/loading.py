"""Reading batches and sampling their plans ahead of the steps, on a thread or in worker processes.

A plan is a function of its `Turn` alone, so the number of workers changes no result.
"""

import ctypes
import multiprocessing
import os
import shutil
import signal
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from bundlerec.data.shards import Shards
from bundlerec.data.stream import Epochs, prefetched
from bundlerec.errors import UserError
from bundlerec.models.base import Plan, Step
from bundlerec.parallel.packing import Packed
from bundlerec.parallel.world import World
from bundlerec.training.learner import Learner
from bundlerec.training.stopping import SIGNALS

MAX_WORKERS = 8
# Plans pass through shared memory, of which a container often has only 64 MB.
SHARED_MEMORY, SHARED_BYTES_PER_WORKER = Path("/dev/shm"), 2**27
SIGNAL_AT_PARENTS_DEATH = 1  # an option of Linux's prctl


class Turn(NamedTuple):
    """A step, and where in the stream its batch starts."""

    step: Step
    epoch: int
    offset: int


def usual_workers(world: World) -> int:
    """The rank's share of the cores, less those that its steps use."""
    if sys.platform != "linux" or not SHARED_MEMORY.is_dir() or multiprocessing.current_process().daemon:
        return 0
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    spare = len(os.sched_getaffinity(0)) // ranks - (
        torch.get_num_threads() if world.device.type == "cpu" else 1
    )
    room = shutil.disk_usage(SHARED_MEMORY).free // (ranks * SHARED_BYTES_PER_WORKER)
    return max(0, min(spare, room, MAX_WORKERS))


def _start_worker(_: int) -> None:
    # A scheduler signals every process of a job, and the rank needs its plans until it has saved.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # an orphan would keep the rank's sockets open, and its run locked
        ctypes.CDLL(None).prctl(SIGNAL_AT_PARENTS_DEATH, signal.SIGKILL)


class _Plans(Dataset):
    def __init__(self, learner: Learner, epochs: Epochs) -> None:
        self._learner, self._epochs = learner, epochs

    def plan(self, turn: Turn) -> Plan:
        return self._learner.plan(self._epochs.batch(turn.epoch, turn.offset).records, turn.step)

    def __getitem__(self, turn: Turn) -> Packed | UserError:
        try:
            return Packed.of(self.plan(turn))
        except UserError as error:  # raised here, it would reach the user with a traceback
            return error


class Loader:
    """Close it to end its workers, which otherwise last from one epoch to the next."""

    def __init__(self, learner: Learner, shards: Shards, batch_size: int, seed: int, workers: int) -> None:
        self._learner, self._turns, world = learner, list[Turn](), learner.world
        self._plans = _Plans(learner, Epochs(shards, batch_size, seed, world.rank, world.size))
        self._workers: Any = None
        if workers:
            self._workers = DataLoader(
                self._plans,
                batch_size=None,
                sampler=self._turns,
                num_workers=workers,
                persistent_workers=True,
                pin_memory=world.device.type == "cuda",
                worker_init_fn=_start_worker,
                multiprocessing_context="fork",  # so that they share the model's arrays
                generator=torch.Generator(),  # else it draws from the caller's stream
            )

    def _made(self, turns: Iterable[Turn]) -> Iterator[Plan | Packed]:
        on_host = self._learner.world.device.type == "cpu"
        return map(self._plans.plan if on_host else self._plans.__getitem__, turns)  # type: ignore[arg-type]

    def plans(self, turns: Iterable[Turn]) -> Generator[Plan, None, None]:
        """Each turn's plan, on the device."""
        self._turns[:] = turns
        with closing(prefetched(self._made(self._turns))) as on_thread:
            for made in on_thread if self._workers is None else self._workers:
                if isinstance(made, UserError):
                    raise made
                yield made.on(self._learner.world.device) if isinstance(made, Packed) else made

    def close(self) -> None:
        # A traceback may keep its iterator alive, and at exit Python would wait for workers that ignore
        # SIGTERM.
        if iterator := getattr(self._workers, "_iterator", None):
            iterator._shutdown_workers()
        self._workers = None
