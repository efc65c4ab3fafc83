"""SIGTERM and SIGUSR1, which a scheduler sends before it takes the nodes away."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bundlerec.errors import Stopped

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
STOPPED = "stopped by a signal; the same command resumes"


class StopSignal:
    """Ends the job at once, except while `deferred`: the loop then saves first."""

    def __init__(self) -> None:
        self.received = self._deferring = False

    def _handle(self, number: int, frame: Any) -> None:
        repeated, self.received = self.received, True
        if not (repeated or self._deferring):
            raise Stopped(STOPPED)

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Only the main thread may set handlers. A caller on another keeps its own.
        wanted = SIGNALS if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._handle) for number in wanted}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        if self.received:
            raise Stopped(STOPPED)
