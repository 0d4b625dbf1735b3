"""Making a call of a reward or an environment. As a program, it answers lines of JSON, one call to a line."""

import importlib
import json
import math
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, SupportsFloat

from megatron_ernie.rl.pools import Answer, Call, Failure

LONGEST_REPLY = 2**16
"""Characters that an environment may answer."""


@cache
def find_function(path: str) -> Callable[[str, dict[str, Any]], object]:
    source, _, name = path.rpartition(":")
    if source.endswith(".py"):
        sys.path.insert(0, str(Path(source).absolute().parent))  # As for a script.
    found = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    if not callable(function := found.get(name)):
        raise LookupError(f"{source} has no function {name}")
    return function


def answer(call: Call) -> Answer:
    """What the function does wrong comes back as a `Failure`, but for hanging. Without a task, it is only found."""
    try:
        function = find_function(call.function)
        value = function(call.text, call.task) if call.task else ""
        if isinstance(value, str):
            return value if len(value) <= LONGEST_REPLY else Failure(f"it returned {len(value):,} characters")
        if isinstance(value, SupportsFloat) and math.isfinite(number := float(value)):
            return number
        return Failure(f"it returned {value!r:.80}")
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Failure(f"it raised {error!r:.300} at {place.filename}, line {place.lineno}")


def serve(lifeline: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The watcher is a process, because a function that hangs may hold the interpreter's lock.
    if not os.fork():
        os.closerange(0, 3)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    # The function gets neither pipe: what it prints goes to stderr.
    calls, answers = os.fdopen(os.dup(0)), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with suppress(BrokenPipeError), os.fdopen(answers, "w") as file:
        for line in calls:
            print(json.dumps(answer(Call(*json.loads(line)))), file=file, flush=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
