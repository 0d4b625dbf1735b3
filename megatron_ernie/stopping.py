"""Requests to stop: signals, and the clock. A loop looks at them between its steps, saves, and ends."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
ECHO_SECONDS = 1
"""One Ctrl-C can arrive twice within this time: from the terminal, and passed on by a launcher."""
STARTED = time.monotonic()


class Stopped(Exception):
    """Unwinds a job, on all its ranks, that has saved its work after a request to stop. It is no failure."""


@dataclass
class StopRequest:
    deadline: float = math.inf
    """By `time.monotonic`."""
    interrupts: bool = False
    """Whether the first signal raises `KeyboardInterrupt`, for work that is safe to leave at any moment."""
    signal_name: str | None = None
    signal_time: float = math.inf

    @property
    def reason(self) -> str | None:
        return self.signal_name or ("train.stop_after_minutes" if time.monotonic() >= self.deadline else None)

    def after(self, step: str) -> Stopped:
        return Stopped(f"Stopped by {self.reason or 'another rank'} after {step}, which is saved.")

    def receive(self, number: int, _frame: object) -> None:
        if self.signal_name is None:
            self.signal_name, self.signal_time = signal.Signals(number).name, time.monotonic()
            if self.interrupts:
                raise KeyboardInterrupt
        elif number == signal.SIGINT and time.monotonic() > self.signal_time + ECHO_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


@contextmanager
def catch_stop_signals(minutes: float | None = None, interrupts: bool = False) -> Iterator[StopRequest]:
    """In this block a signal only makes a request, as does the process's passing the age of `minutes`.

    A Ctrl-C after such a signal ends the process at once.
    """
    request = StopRequest(STARTED + 60 * (minutes or math.inf), interrupts)
    catchable = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    under_nohup = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else set()
    before = {number: signal.signal(number, request.receive) for number in catchable if number not in under_nohup}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
