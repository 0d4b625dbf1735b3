"""What happens to files on disks."""

import json
import os
import resource
from contextlib import contextmanager


def flip(file, at=None):
    """One bit of the byte `at`, or of the middle one."""
    at = file.stat().st_size // 2 if at is None else at
    with file.open("r+b") as opened:
        os.pwrite(opened.fileno(), bytes([os.pread(opened.fileno(), 1, at)[0] ^ 1]), at)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-1])


def lose(file):
    file.unlink()


def raise_version(file):
    """As a later release would write it, whose checksum we cannot compute."""
    text, end, payload = file.read_bytes().partition(b"\n}\n")
    content = json.loads(text + end)
    file.write_bytes(json.dumps(content | {"version": content["version"] + 1}, indent=2).encode() + b"\n" + payload)


@contextmanager
def room_for(size):
    """The system refuses this process any write that takes a file past `size` bytes. It needs no privileges."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}
