"""The pool of CPU workers on this machine."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from queue import SimpleQueue

from megatron_ernie.errors import UserError
from megatron_ernie.rl import worker
from megatron_ernie.rl.pools import Answer, Call, Failure
from megatron_ernie.rl.rewards import BUILT_IN, function_path
from megatron_ernie.rl.settings import RLSettings

MOST_TRIES = 3
"""A call whose process has ended this often is taken to be what ends it."""


class Process:
    """Makes one call at a time, in a process that is killed if the call hangs, and started again for the next.

    It ends, with all that it has started, once the pipe whose reading end is `lifeline` has no writer left.
    """

    def __init__(self, seconds: float, lifeline: int) -> None:
        self.seconds, self.lifeline = seconds, lifeline
        self.child: subprocess.Popen[bytes] | None = None

    def ask(self, call: Call) -> Answer:
        """Slurm's signals reach this process too, so a call that loses it is made again."""
        for _ in range(MOST_TRIES):
            child = self.child = self.child or self._start()
            assert child.stdin
            assert child.stdout
            with suppress(BrokenPipeError):  # The empty line below reports it.
                child.stdin.write(f"{json.dumps(call)}\n".encode())
                child.stdin.flush()
            answered = select.select([child.stdout], [], [], self.seconds)[0]
            if answered and (line := child.stdout.readline()):
                return Failure(*value) if isinstance(value := json.loads(line), list) else value
            self.stop()
            if not answered:
                return Failure(f"it did not return within rl.timeout_seconds={self.seconds:g}")
        return Failure(f"its process ended with status {child.returncode}")

    def stop(self) -> None:
        child, self.child = self.child, None
        if child:
            with suppress(ProcessLookupError, BrokenPipeError), child:  # Closes the pipes, and waits.
                os.killpg(child.pid, signal.SIGKILL)

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-m", worker.__name__, str(self.lifeline)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            pass_fds=[self.lifeline],
            start_new_session=True,  # Out of the reach of Ctrl-C, and in a group that can be killed as one.
        )


class LocalWorkers:
    """Calls run in the background, but are reported only once needed, so no result depends on timing.

    The built-in functions are quick and bounded, and need no process.
    """

    def __init__(self, count: int, seconds: float) -> None:
        self.lifeline, self.held = os.pipe()
        self.processes, self.idle = [Process(seconds, self.lifeline) for _ in range(count)], SimpleQueue[Process]()
        for process in self.processes:
            self.idle.put(process)
        self.threads = ThreadPoolExecutor(count)
        self.calls: dict[int, Future[Answer] | Call] = {}

    def submit(self, key: int, call: Call) -> None:
        self.calls[key] = call if call.function in BUILT_IN else self.threads.submit(self._ask, call)

    def poll(self, needed: Sequence[int]) -> dict[int, Answer]:
        """Up to the first that goes wrong, so that the controller need not sit out every other timeout."""
        ended: dict[int, Answer] = {}
        for key in needed:
            call = self.calls.pop(key)
            ended[key] = call.result() if isinstance(call, Future) else worker.answer(call)
            if isinstance(ended[key], Failure):
                break
        return ended

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        os.close(self.held)
        self.threads.shutdown()
        for process in self.processes:
            process.stop()
        os.close(self.lifeline)

    def _ask(self, call: Call) -> Answer:
        process = self.idle.get()
        try:
            return process.ask(call)
        finally:
            self.idle.put(process)


def check_functions(settings: RLSettings) -> None:
    """Refuse a reward or an environment that cannot be imported, before anything is trained."""
    with closing(LocalWorkers(1, settings.timeout_seconds)) as workers:
        for key, value in {"rl.reward": settings.reward, "rl.environment": settings.environment}.items():
            if value is not None:
                workers.submit(0, Call(function_path(key, value), "", {}))
                if isinstance(answer := workers.poll([0])[0], Failure):
                    raise UserError(f"{key}={value} cannot be loaded: {answer.reason}. Mend it, or name another.")
