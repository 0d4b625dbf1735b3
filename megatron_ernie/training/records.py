"""Where each step's metrics go: metrics.jsonl, TensorBoard and, when asked, Weights & Biases."""

import importlib.util
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from megatron_ernie.errors import UserError
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.settings import Config, LoggingSettings

Record = Callable[[dict[str, float]], None]


def check_logging(settings: LoggingSettings) -> None:
    if settings.wandb_project and importlib.util.find_spec("wandb") is None:
        raise UserError("logging.wandb_project is set, but wandb is not installed. Install it with: pip install wandb")


@contextmanager
def open_records(folder: RunFolder, config: Config, step: int) -> Iterator[Record]:
    """Records go on after `step`. Those of later steps, which the run is about to take again, are dropped."""
    with ExitStack() as stack:
        records = [stack.enter_context(_json_lines(folder.metrics, step))]
        if config.logging.tensorboard:
            records.append(stack.enter_context(_tensorboard(folder.path / "tensorboard", step)))
        if config.logging.wandb_project:
            records.append(stack.enter_context(_wandb(folder.path, config)))

        def record(metrics: dict[str, float]) -> None:
            for each in records:
                each(metrics)

        yield record


@contextmanager
def _json_lines(path: Path, step: int) -> Iterator[Record]:
    with path.open("a+b", buffering=0) as file:
        os.truncate(path, _length_up_to(path, step))

        def record(metrics: dict[str, float]) -> None:
            file.write(f"{json.dumps(metrics)}\n".encode())

        yield record


def _length_up_to(path: Path, step: int) -> int:
    """The bytes of the whole lines up to `step`."""
    length = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if not line.endswith(b"\n") or (line.strip() and json.loads(line)["step"] > step):
                    break
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{path}, line {number} is not a line of metrics. Mend or delete that line.") from error
            length += len(line)
    return length


@contextmanager
def _tensorboard(path: Path, step: int) -> Iterator[Record]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(path, purge_step=step + 1, max_queue=1000, flush_secs=30) as writer:

        def record(metrics: dict[str, float]) -> None:
            for name in metrics.keys() - {"step"}:
                writer.add_scalar(name, metrics[name], metrics["step"])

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
