import pytest

from megatron_ernie.parallel.host import cgroup_limits


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "4096"}, [4096]),
        ("0::/job/step", {"job/memory.max": "8192", "job/step/memory.max": "max", "other/memory.max": "1"}, [8192]),
        ("4:memory:/docker/abc\n1:cpu:/", {"memory/memory.limit_in_bytes": "512"}, [512]),
        ("0::/", {}, []),
    ],
    ids=["container", "slurm", "version-1", "none"],
)
def test_the_limits_of_the_groups_around_the_process_are_found(tmp_path, membership, files, expected):
    contents = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(cgroup_limits(tmp_path)) == expected
