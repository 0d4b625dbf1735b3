"""The pool of CPU workers on this machine."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from queue import SimpleQueue

from megatron_ernie.errors import UserError
from megatron_ernie.rl import worker
from megatron_ernie.rl.pools import Answer, Call, Failure, Lost
from megatron_ernie.rl.rewards import BUILT_IN, function_path
from megatron_ernie.rl.settings import RLSettings


class Process:
    """Makes one call at a time, in a process that is killed if the call hangs, and started again for the next."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.closed = seconds, False
        self.child: subprocess.Popen[bytes] | None = None

    def ask(self, call: Call) -> Answer | Lost:
        child = self.child = self.child or self._start()
        assert child.stdin
        assert child.stdout
        with suppress(BrokenPipeError):  # The empty line below reports it.
            child.stdin.write(f"{json.dumps(call)}\n".encode())
            child.stdin.flush()
        answered = not self.closed and select.select([child.stdout], [], [], self.seconds)[0]
        if answered and (line := child.stdout.readline()):
            return Failure(*value) if isinstance(value := json.loads(line), list) else value
        self.stop()
        if answered:
            return Lost(f"its process ended with status {child.returncode}")
        return Failure(f"it did not return within rl.timeout_seconds={self.seconds:g}")

    def kill(self) -> None:
        """With all that it has started. Any thread may call this."""
        if child := self.child:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        child, self.child = self.child, None
        if child:
            with suppress(BrokenPipeError), child:  # Closes the pipes, and waits.
                pass

    def _start(self) -> subprocess.Popen[bytes]:
        command, pipe = [sys.executable, "-m", worker.__name__, str(self.seconds)], subprocess.PIPE
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)


class LocalWorkers:
    """Calls run in the background, but are reported only once needed, so no result depends on timing.

    The built-in functions are quick and bounded, and need no process.
    """

    def __init__(self, count: int, seconds: float) -> None:
        self.processes, self.idle = [Process(seconds) for _ in range(count)], SimpleQueue[Process]()
        for process in self.processes:
            self.idle.put(process)
        self.threads = ThreadPoolExecutor(count)
        self.calls: dict[int, Future[Answer | Lost] | Call] = {}

    def submit(self, calls: Mapping[int, Call]) -> None:
        for key, call in calls.items():
            self.calls[key] = call if call.function in BUILT_IN else self.threads.submit(self._ask, call)

    def poll(self, needed: Sequence[int]) -> dict[int, Answer | Lost]:
        """Up to the first that goes wrong, so that the controller need not sit out every other timeout."""
        ended: dict[int, Answer | Lost] = {}
        for key in needed:
            call = self.calls.pop(key)
            ended[key] = call.result() if isinstance(call, Future) else worker.answer(call)
            if isinstance(ended[key], Failure | Lost):
                break
        return ended

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        for process in self.processes:
            process.closed = True
            process.kill()
        self.threads.shutdown()
        for process in self.processes:
            process.stop()

    def _ask(self, call: Call) -> Answer | Lost:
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
                workers.submit({0: Call(function_path(key, value), "", {})})
                if isinstance(answer := workers.poll([0])[0], Failure | Lost):
                    raise UserError(f"{key}={value} cannot be loaded: {answer.reason}. Mend it, or name another.")
