"""Where each step's metrics go: metrics.jsonl, TensorBoard and, when asked, Weights & Biases."""

import importlib.util
import json
import logging
import math
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from megatron_ernie.errors import UserError
from megatron_ernie.files import writing
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.settings import Config, LoggingSettings

log = logging.getLogger(__name__)

Record = Callable[[dict[str, float]], None]


def check_logging(settings: LoggingSettings) -> None:
    if settings.wandb_project and importlib.util.find_spec("wandb") is None:
        raise UserError("logging.wandb_project is set, but wandb is not installed. Install it with: pip install wandb")


def open_records(folder: RunFolder, config: Config, resources: ExitStack) -> list[Record]:
    """Records go on after the folder's newest checkpoint. Those of later steps, to be taken again, are dropped."""
    records = [json_lines(folder.metrics, folder.saved_step)]
    if config.logging.tensorboard:
        records.append(_tensorboard(folder.path / "tensorboard", folder.saved_step))
    if config.logging.wandb_project:
        records.append(_wandb(folder.path, config))
    return [resources.enter_context(each) for each in records]


@contextmanager
def json_lines(path: Path, step: int) -> Iterator[Record]:
    with writing(path):
        file = path.open("ab", buffering=0)
    with file:
        if (length := _length_up_to(path, step)) < file.tell():
            log.warning("the steps after %d were not saved: they are taken again, and their metrics replaced.", step)
            file.truncate(length)

        def record(metrics: dict[str, float]) -> None:
            line = f"{json.dumps(metrics)}\n".encode()
            with writing(path):
                while line:  # A disk that fills up takes a part, and fails only at the rest.
                    line = line[file.write(line) :]

        yield record


def _length_up_to(path: Path, step: int) -> int:
    """The bytes of the whole lines up to `step`. A long run has millions, so it bisects to the last of them."""
    with path.open("rb") as file:
        offset = bisect_right(range(path.stat().st_size), float(step), key=partial(_step_after, file))
        file.seek(max(offset - 1, 0))
        length = offset - 1 + len(file.readline()) if offset else 0
        for line in file:
            found = _step_in(line) if line.strip() else 0
            if not line.endswith(b"\n") or step < found < math.inf:
                break
            if found == math.inf:
                file.seek(0)
                number = file.read(length).count(b"\n") + 1
                raise UserError(f"{path}, line {number} is not a line of metrics. Mend or delete that line.")
            length += len(line)
    return length


def _step_after(file: BinaryIO, offset: int) -> float:
    """That of the line after the one that holds the byte at `offset`."""
    file.seek(offset)
    file.readline()
    return _step_in(file.readline())


def _step_in(line: bytes) -> float:
    """Infinite, if it is not a line of metrics."""
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf


@contextmanager
def _tensorboard(path: Path, step: int) -> Iterator[Record]:
    """Not through `SummaryWriter`, whose thread dies with a traceback on a full disk."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    with writing(path):
        path.mkdir(exist_ok=True)
        file = (path / f"events.out.tfevents.{time.time():.6f}").open("ab", buffering=0)

    def write(**fields: Any) -> None:
        with writing(path):
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def record(metrics: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items() if name != "step"]
        write(step=metrics["step"], summary={"value": values})

    with file:
        write(file_version="brain.Event:2")
        write(step=step + 1, session_log={"status": SessionLog.START})  # It hides earlier events from that step on.
        yield record


@contextmanager
def _wandb(path: Path, config: Config) -> Iterator[Record]:
    import wandb

    # Each launch is a run of its own in the folder's group, since a W&B run cannot take a step twice.
    settings = config.model_dump(mode="json")
    try:
        run = wandb.init(project=config.logging.wandb_project, group=path.resolve().name, dir=path, config=settings)
    except wandb.Error as error:
        raise UserError(f"logging.wandb_project is set, but Weights & Biases refused to start: {error}") from error
    with run:
        yield lambda metrics: run.log(metrics, step=int(metrics["step"]))
