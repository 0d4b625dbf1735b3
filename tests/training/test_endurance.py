"""What a run holds does not grow with its steps. `python -m benchmarks endurance` measures a long one."""

import gc
import threading
from pathlib import Path

import pytest
import torch

from megatron_ernie.checkpoint.saver import Saver


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts open files as Linux lists them")
def test_tensors_open_files_and_threads_do_not_pile_up(job, monkeypatch):
    save, counts = Saver.save, []

    def save_and_count(saver, *args):
        save(saver, *args)
        saver.wait()
        gc.collect()
        tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
        counts.append((tensors, len(list(Path("/proc/self/fd").iterdir())), threading.active_count()))

    monkeypatch.setattr(Saver, "save", save_and_count)
    job.train("train.steps=40", "checkpoint.every=10", "logging.tensorboard=true", "elastic.enabled=true")
    early, late = counts[0], counts[2]
    assert late[1:] == early[1:]
    assert late[0] < early[0] + 20, "that would be one tensor a step"
