"""How much of its node's memory a rank may use."""

import os
from collections.abc import Iterator
from pathlib import Path


def host_memory() -> int:
    """This rank's share of the bytes that its node has, or that a container or Slurm allows it."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *cgroup_limits()]) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Those on the memory of this process's control group and of all groups around it, in either version."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
        for folder in (Path(group), *Path(group).parents) if name else ():
            file = root / "sys/fs/cgroup" / controllers / folder.relative_to("/") / str(name)
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdecimal():
                yield int(limit)
