"""Ending a job, with the reason, when one of its ranks is dead, frozen, cut off or stuck.

A thread of each rank reports to torchrun's store at every beat. The leader reads all reports a few times in each
timeout, and the others read only the leader's. Time is counted in beats, so a job that is suspended as a whole goes on.
"""

import json
import math
import os
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from megatron_ernie.parallel.ledger import History, Lag, Ledger, Report, find_lag, find_silent

SURVEYS = 4
"""In each timeout. Once a connection has broken, there is one at each beat."""
REPORTS_PER_SECOND = 1000
"""The most that the store gets, from any number of ranks."""
COMPILERS = {("triton.compiler.compiler", "compile"), ("torch._dynamo.convert_frame", "_compile")}


class Watch:
    def __init__(self, store: dist.Store, rank: int, size: int, ledger: Ledger, timeout_minutes: float) -> None:
        """`store` must be a connection that nothing else uses."""
        self.store, self.rank, self.size, self.ledger = store, rank, size, ledger
        self.seconds = max(min(0.5, 60 * timeout_minutes / (4 * SURVEYS)), size / REPORTS_PER_SECOND)
        self.beats_per_survey = math.ceil(60 * timeout_minutes / self.seconds / SURVEYS)
        self.timeout = f"run.timeout_minutes={timeout_minutes:g}"
        self.report = self.leader = Report(0, {})
        self.surveys, self.surveys_since_alarm = deque[list[Report]](), deque[list[Report]]()
        self.alarm = ""
        """Which connection broke, once any rank has found one broken."""
        self.leaving, self.ending = threading.Event(), threading.Lock()

    @contextmanager
    def running(self) -> Iterator[None]:
        # Two threads, since a call to a store that has vanished may never return.
        threads = [threading.Thread(target=target, daemon=True) for target in (self._beat, self._listen)]
        self.ledger.on_loss = self._raise_alarm
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.ledger.on_loss = None
            self.leaving.set()
            for thread in threads:
                thread.join(SURVEYS * self.seconds)
            if self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
                # The store ends with this process. The others first read that it has left.
                time.sleep(2 * self.seconds)

    def _raise_alarm(self, operation: str) -> None:
        """The caller waits here for the end of the process."""
        self.alarm = self.alarm or f"rank {self.rank} lost its connection in {operation}"
        self.leaving.wait()

    def _beat(self) -> None:
        try:
            for key in ("alarm", "verdict"):
                self.store.compare_set(key, "", "")  # Makes the key, and overwrites nothing.
            self._publish()
            while not self.leaving.wait(self.seconds):
                self._publish()
                self._read_news()
                if self.rank == 0 and (self.alarm or self.report.beats % self.beats_per_survey == 0):
                    self._survey()
            self._publish()
        except dist.DistError:
            if not self.leader.has_left:
                self.alarm = self.alarm or "the connection to its store broke"

    def _publish(self) -> None:
        last, channels = self.report, dict(self.ledger.channels)
        counts = {name: history.length for name, history in channels.items()}
        compiling = last.compiling_beats + _is_compiling()
        report = Report(last.beats + 1, counts, compiling, bool(self.ledger.waits), self.leaving.is_set())
        details = {"host": socket.gethostname(), "place": _place(), "channels": channels}
        self.store.set(f"details/{self.rank}", json.dumps(details))
        self.store.set(f"report/{self.rank}", json.dumps(report))
        self.report = report

    def _read_news(self) -> None:
        if self.alarm:
            self.store.compare_set("alarm", "", self.alarm)
        alarm, verdict, leader = self.store.multi_get(["alarm", "verdict", "report/0"])
        if verdict:
            self._end(*json.loads(verdict))
        self.alarm, self.leader = alarm.decode() or self.alarm, Report(*json.loads(leader))

    def _survey(self) -> None:
        reports = self.store.multi_get([f"report/{rank}" for rank in range(self.size)])
        surveys = self.surveys_since_alarm if self.alarm else self.surveys
        surveys.append([Report(*json.loads(report)) for report in reports])
        if len(surveys) <= SURVEYS:
            return
        before, now = surveys.popleft(), surveys[-1]
        if silent := [rank for rank in find_silent(before, now) if self.alarm or not now[rank].has_left]:
            self._pronounce(self._describe_silence(silent, self._details(silent[0])["host"]), silent)
        elif self.alarm:
            self._pronounce(f"{self.alarm}, though all ranks are alive. Check the network.", [])
        elif lag := find_lag(before, now):
            self._pronounce(self._describe_lag(lag), [])

    def _listen(self) -> None:
        """End the job if the leader falls silent, or the store with it."""
        heard, beats_then, quiet = self.leader.beats, self.report.beats, 0
        while not self.leaving.wait(self.seconds):
            quiet += 1
            if self.leader.beats != heard or (self.leader.has_left and not self.alarm):
                heard, beats_then, quiet = self.leader.beats, self.report.beats, 0
            if quiet < SURVEYS * (2 if self.alarm else self.beats_per_survey):
                continue
            if self.rank and self.report.beats > beats_then + 1:
                self._end(self._describe_silence([0], os.environ["MASTER_ADDR"]), [0])
            self._end(
                f"rank {self.rank} has lost contact with the torchrun on {os.environ['MASTER_ADDR']}: that has ended, "
                f"or one of the two nodes is cut off{self._circumstances()}."
            )

    def _describe_silence(self, ranks: list[int], host: str) -> str:
        others = f", like {len(ranks) - 1} more up to rank {ranks[-1]}" * (len(ranks) > 1)
        state = "is gone" if self.alarm else f"has been frozen or cut off for {self.timeout}"
        return f"rank {ranks[0]} on {host} {state}{others}{self._circumstances()}."

    def _circumstances(self) -> str:
        if self.alarm:
            return f"; {self.alarm}"
        waits = list(self.ledger.waits.values())
        return f"; rank {self.rank} waits in {waits[0]}" if waits else ""

    def _describe_lag(self, lag: Lag) -> str:
        late, waiting = self._details(lag.late), self._details(lag.waiting)
        operation = History(*waiting["channels"][lag.channel]).describe(lag.number)
        return (
            f"rank {lag.late} on {late['host']} has not arrived for {self.timeout} at {operation}, where rank "
            f"{lag.waiting} waits. It is in {late['place']}. If that may take so long, raise the timeout."
        )

    def _details(self, rank: int) -> dict[str, Any]:
        return json.loads(self.store.get(f"details/{rank}"))

    def _pronounce(self, reason: str, silent: list[int]) -> None:
        self.store.set("verdict", json.dumps([reason, silent]))
        self._end(reason, silent)

    def _end(self, reason: str, silent: Collection[int] = ()) -> None:
        """The first rank of each node that still can says why. No exception would reach a thread in a collective."""
        with self.ending:
            neighbours = range(self.rank - int(os.environ.get("LOCAL_RANK", "0")), self.rank)
            try:
                if all(rank in silent for rank in neighbours):
                    print(f"error: {reason} The same command goes on from the last save.", file=sys.stderr, flush=True)
                time.sleep(SURVEYS * self.seconds)  # For the others to read the verdict, before the store goes.
            finally:
                os._exit(1)


def _is_compiling() -> bool:
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any((frame.f_globals.get("__name__"), frame.f_code.co_name) in COMPILERS for frame in frames)


def _place() -> str:
    """The innermost line of this package that the main thread runs."""
    for frame, line in traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0]):
        if (module := frame.f_globals.get("__name__", "")).startswith("megatron_ernie."):
            return f"{module}.{frame.f_code.co_qualname}, line {line}"
    return "the code that called megatron_ernie"
