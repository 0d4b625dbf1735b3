"""`ernie eval` and `ernie lm-eval`."""

import importlib.util
import json
import os
import sys
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from megatron_ernie.cli.options import Device, Ep, Experts, ExpertsPerToken, Layers, ModelPath, Precision, Tp
from megatron_ernie.data.settings import MAX_DAMAGED
from megatron_ernie.errors import UserError

Data = Annotated[
    list[str],
    typer.Option(metavar="PATH", help="A file, folder, glob or Megatron prefix of texts, media or tasks. May repeat."),
]
SeqLen = Annotated[int | None, typer.Option(min=1, help="Text is cut at this length. The default is the model's own.")]
Limit = Annotated[int | None, typer.Option(min=1, help="The most sequences, transcripts, and tasks of each file.")]
Stop = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Ends the response to a task. May repeat.")]


class Direction(StrEnum):
    BOTH = "both"
    READ = "read"
    GENERATE = "generate"


def evaluate(
    model: ModelPath,
    data: Data,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    direction: Annotated[Direction, typer.Option(help="Score media as read, as generated, or both.")] = Direction.BOTH,
    seq_len: SeqLen = None,
    limit: Limit = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest response or transcript.")] = 256,
    stop: Stop = None,
    text_key: Annotated[str, typer.Option(help="The JSON key or Parquet column that holds the text.")] = "text",
    cache_dir: Annotated[Path | None, typer.Option(help="Where indexes are kept, as data.cache_dir.")] = None,
    max_damaged: Annotated[float, typer.Option(min=0, max=0.99, help="As data.max_damaged.")] = MAX_DAMAGED,
    layers: Layers = None,
    experts: Experts = None,
    experts_per_token: ExpertsPerToken = None,
    device: Device = "auto",
    precision: Precision = "auto",
    tp: Tp = 1,
    ep: Ep = 1,
) -> None:
    """Score a model on your data. It gives the loss on each modality, the word error rate, and accuracy on tasks.

    A task file is JSON lines with a prompt and an answer.
    """
    from megatron_ernie.data.held_out import HeldOut
    from megatron_ernie.training.progress import Display

    results: dict[str, float] = {}
    with redirect_stdout(sys.stderr), Display(silent=os.environ.get("RANK", "0") != "0") as display:
        held_out = HeldOut(data, text_key, cache_dir, display.working, direction.value, max_damaged)
        from megatron_ernie.analysis.evaluation import measure_accuracy, measure_loss, measure_wer, task_requests
        from megatron_ernie.inference.model import load

        loaded = load(
            model, device=device, precision=precision, tp=tp, ep=ep,
            layers=layers, experts=experts, experts_per_token=experts_per_token,
        )  # fmt: skip
        tasks = [task for each in held_out.tasks.values() for task in each[:limit]]
        requests = task_requests(loaded, tasks, max_tokens, stop or ())
        if held_out.modalities:
            results |= measure_loss(loaded, held_out, seq_len, limit, display.working)
        if direction != Direction.GENERATE and (transcripts := held_out.transcripts(limit)):
            results |= measure_wer(loaded, transcripts, max_tokens, display.working)
        if tasks:
            results |= measure_accuracy(loaded, tasks, requests, display.working)
    if loaded.mesh.world.leads:
        typer.echo(json.dumps(results) if as_json else _table(results))


def _table(results: dict[str, float]) -> str:
    return "\n".join(f"{name:<15}{value:{',' if isinstance(value, int) else '.4f'}}" for name, value in results.items())


def lm_eval(
    context: typer.Context,
    model: ModelPath,
    layers: Layers = None,
    experts: Experts = None,
    experts_per_token: ExpertsPerToken = None,
    device: Device = "auto",
    precision: Precision = "auto",
    tp: Tp = 1,
    ep: Ep = 1,
) -> None:
    """Score a model with lm-evaluation-harness. Options not listed here, such as --tasks, go to `lm-eval run`."""
    if not importlib.util.find_spec("lm_eval"):
        raise UserError("lm-evaluation-harness is not installed. Add the extra: pip install 'megatron-ernie[lm-eval]'")
    from lm_eval.__main__ import cli_evaluate

    import megatron_ernie.analysis.harness  # noqa: F401 (registers the model)

    cut = {"layers": layers, "experts": experts, "experts_per_token": experts_per_token}
    options = json.dumps({"pretrained": str(model), "precision": precision, "tp": tp, "ep": ep} | cut)
    sys.argv = ["ernie lm-eval", "run", "--model", "ernie", "--model_args", options, "--device", device, *context.args]
    try:
        cli_evaluate()
    except ValueError as error:  # The harness's way to refuse a task or an option.
        raise UserError(f"lm-evaluation-harness stopped: {error}") from error
