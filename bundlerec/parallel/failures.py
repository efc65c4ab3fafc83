"""Ending the whole job when one rank fails alone.

The others may be waiting for it in a collective, which under NCCL nothing but the timeout would end. So the
rank leaves word in the rendezvous store, and a thread on each of the others watches for it.
"""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from bundlerec.errors import Stopped, UserError
from bundlerec.parallel.devices import local_rank

KEY, SIGNALLED = "failure", "was stopped by a signal"
# The grace is for ranks that have met the same error, or whose collective fails by itself, to leave in order.
POLL_SECONDS, GRACE_SECONDS = 1, 4


def _watch(store: dist.Store, left: threading.Event) -> None:
    try:
        while not store.check([KEY]):
            if left.wait(POLL_SECONDS):
                return
        word = store.get(KEY).decode()
    except dist.DistError:
        word = "the job's first node is gone"
    if not left.wait(GRACE_SECONDS):
        if local_rank() == 0:
            print(f"bundlerec: {word}", file=sys.stderr, flush=True)
        os._exit(os.EX_TEMPFAIL if word.endswith(SIGNALLED) else 1)


def _described(error: BaseException) -> str:
    if isinstance(error, Stopped):
        return SIGNALLED
    if isinstance(error, UserError | OSError):
        return f"failed: {error}"
    return "failed:\n" + "".join(traceback.format_exception(error))


@contextmanager
def failing_together(store: Any, rank: int) -> Iterator[None]:
    """If any rank leaves the block by an error, every other soon leaves it too, or its process ends."""
    left = threading.Event()
    watcher = threading.Thread(target=_watch, args=(store.clone(), left), name="failures", daemon=True)
    watcher.start()
    try:
        yield
    except BaseException as error:
        first = mine = f"rank {rank} {_described(error)}"
        with suppress(dist.DistError):
            first = store.compare_set(KEY, "", mine).decode()
        if first == mine or not isinstance(error, RuntimeError):
            raise
        # This is only a collective's complaint that the rank which failed first has gone.
        raise (Stopped(first) if first.endswith(SIGNALLED) else UserError(first)) from error
    finally:
        left.set()
        watcher.join(GRACE_SECONDS)
