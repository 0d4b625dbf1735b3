import contextlib

import pytest

from tests.support.job import Job

pytest.register_assert_rewrite("tests.checkpoint.support")


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A tiny run with two MTP depths and two checkpoints, which no test may change."""
    folder = tmp_path_factory.mktemp("job")
    with contextlib.chdir(folder):
        return folder / Job(folder).train("train.steps=2", "checkpoint.every=1", "model.mtp_depth=2")
