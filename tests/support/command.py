"""The real command on ranks that are forked from a server, which spares each its imports."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.ranks import PRELOAD, fork_server
from megatron_ernie.cli.main import main

PRELOAD.extend([__name__, "megatron_ernie.data.curation.run"])


def open_store():
    """As torchrun keeps one for its ranks, through all restarts."""
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


class Command:
    """`ernie ARGUMENTS` in the working folder, with torchrun's environment. Each rank first calls `before(rank)`."""

    def __init__(self, *arguments, ranks=1, per_node=None, store=None, before=None):
        self.store, self.logs = store or open_store(), tempfile.TemporaryDirectory()
        self.processes, per_node = [], per_node or ranks
        for rank in range(ranks):
            place = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": rank % per_node, "LOCAL_WORLD_SIZE": per_node}
            place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
            environment = os.environ | {name: str(value) for name, value in place.items()}
            work = [*map(str, arguments)], environment, Path.cwd(), Path(self.logs.name, str(rank)), before
            self.processes.append(fork_server().Process(target=_run, args=work))
            self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()

    def wait(self, ranks=None, timeout=240):
        """The statuses of the `ranks`, or of all."""
        processes = self.processes if ranks is None else [self.processes[rank] for rank in ranks]
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        return [process.exitcode for process in processes]

    def wait_for_a_failure(self, timeout=240):
        """Until a rank fails, or all have ended. Returns the statuses that are not 0."""
        while running := [process.sentinel for process in self.processes if process.exitcode is None]:
            if any(process.exitcode for process in self.processes):
                break
            assert wait(running, timeout), f"it hangs: {self.errors()}"
        return [process.exitcode for process in self.processes if process.exitcode]

    def errors(self):
        """What each rank has written to its standard error."""
        return [Path(self.logs.name, str(rank)).read_text() for rank in range(len(self.processes))]


def run_command(*arguments, **options):
    with Command(*arguments, **options) as command:
        assert not command.wait_for_a_failure(), command.errors()


def torchrun(job, *arguments, overrides=(), prefix=(), **environment):
    """`ernie train` under the real launcher, imports and all."""
    command = [*prefix, sys.executable, "-m", "torch.distributed.run", *arguments, "-m", "megatron_ernie", "train"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*command, job.file, *overrides], env=os.environ | environment, **pipes)


def _run(arguments, environment, folder, log, before):
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    torch.set_num_threads(1)
    if before:
        before(int(os.environ["RANK"]))
    sys.argv = ["ernie", *arguments]
    main()
