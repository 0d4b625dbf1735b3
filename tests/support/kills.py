"""Killing the real command at a seeded moment of a chosen phase, and starting it again.

A thread of each rank looks at the stacks every millisecond. The looks that find a phase are its clock: the unbroken
run measures each phase's length, and a kill comes at a random share of it.
"""

import json
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks.ranks import PRELOAD
from tests.support.command import Command, open_store, run_command

PRELOAD.append(__name__)

PHASES = {
    "saving": "checkpoint.saver._write",
    "training": "training.step.trainer.step",
    "preparing": "data.curation.",
    "text tokenizer": "training.launch.provision.text",
    "vision tokenizer": "training.fitting.vision.",
    "audio tokenizer": "training.fitting.audio.",
    "indexing": "data.corpus.",
    "start-up": "training.launch.",
}
"""By the beginning of a module's and a function's name. A thread is in the first phase that its stack shows."""


def current_phases():
    """Each phase that some thread works in, and where. Waiting for other ranks to do the work does not count."""
    phases = {}
    for top in sys._current_frames().values():
        stack = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame, _ in traceback.walk_stack(top)]
        own = [name.removeprefix("megatron_ernie.") for name in stack if name.startswith("megatron_ernie.")]
        phase = next((phase for phase, mark in PHASES.items() if any(name.startswith(mark) for name in own)), None)
        if phase and not own[0].startswith("parallel.world."):
            phases[phase] = own[0]
    return phases


def look(notes, moment, rank):
    """Note each look in a file of this rank. At the `moment`, a rank, a phase and a count, kill the process."""

    def keep_looking():
        counts = Counter()
        with (notes / str(rank)).open("w", buffering=1) as file:
            while True:
                time.sleep(0.001)
                for phase, place in current_phases().items():
                    counts[phase] += 1
                    print(json.dumps([phase, place]), file=file)
                    if (rank, phase, counts[phase]) == moment:
                        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=keep_looking, daemon=True).start()


class Subject:
    """A command on some ranks, and the `folder` of its unbroken run. `{}` in an argument stands for a run's folder."""

    def __init__(self, folder, arguments, ranks):
        self.folder, self.arguments, self.ranks = folder, arguments, ranks
        self.notes = folder.with_name(f"{folder.name}-looks")
        self.notes.mkdir()
        run_command(*self._arguments(folder), ranks=ranks, before=partial(look, self.notes, None))
        self.lengths = [Counter(phase for phase, _ in self._looks(rank)) for rank in range(ranks)]

    def kill_and_restart(self, folder, phase, random):
        """Kill one rank in `phase`, and the others after it, as torchrun would. Returns the rank and its place."""
        lengths = [each[phase] for each in self.lengths]
        assert any(lengths), f"no rank was seen in the phase {phase}: is {PHASES[phase]} still its name?"
        (victim,), store = random.choices(range(self.ranks), lengths), open_store()
        share, length = random.random(), lengths[victim]
        for _ in range(10):
            shutil.rmtree(folder, ignore_errors=True)
            before = partial(look, self.notes, (victim, phase, 1 + int(share * length)))
            with Command(*self._arguments(folder), ranks=self.ranks, store=store, before=before) as command:
                statuses = command.wait_for_a_failure()
            if statuses:
                break
            length = sum(seen == phase for seen, _ in self._looks(victim))  # This run was faster, and got through.
        assert -signal.SIGKILL in statuses, command.errors()
        seen, place = self._looks(victim)[-1]
        assert seen == phase
        run_command(*self._arguments(folder), ranks=self.ranks, store=store)
        return victim, place

    def _arguments(self, folder):
        return [str(argument).replace("{}", str(folder)) for argument in self.arguments]

    def _looks(self, rank):
        return [json.loads(line) for line in Path(self.notes, str(rank)).read_text().splitlines()]
