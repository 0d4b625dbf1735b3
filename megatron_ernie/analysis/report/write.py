"""Making a run's report, on one rank or on several."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_ernie.analysis.report.history import History
from megatron_ernie.analysis.report.page import render_page
from megatron_ernie.analysis.report.samples import Sample
from megatron_ernie.analysis.report.study import study_model
from megatron_ernie.checkpoint.manifest import newest_checkpoint
from megatron_ernie.errors import UserError
from megatron_ernie.files import write_atomically
from megatron_ernie.inference.model import load
from megatron_ernie.inference.request import USUAL_SUFFIXES
from megatron_ernie.parallel.world import join_world
from megatron_ernie.training.progress import Display

AT_ONCE = 32
"""Samples. It bounds the KV cache."""


def write_report(
    history: History, out: Path, samples: Path | None, data: Sequence[str], positions: int, **placement: Any
) -> None:
    """`placement` holds options of `load`. With `samples`, the generated ones are also left in that folder."""
    with join_world() as world, Display(silent=not world.leads) as display:
        study = None
        if checkpoint := world.share(newest_checkpoint(history.folder.checkpoints)):
            model = load(checkpoint, max_batch=AT_ONCE, **placement)
            study = study_model(model, history, data, positions, display.working)
        else:
            display.say("The run has no checkpoint yet, so the report has only its curves, and there are no samples.")
        with world.together():
            if world.leads:
                _write(out, render_page(history, study), "--out")
                display.say(f"Wrote {out}")
                if samples and study:
                    _write_samples(samples, study.galleries)
                    display.say(f"Wrote the generated samples to {samples}")


def _write_samples(folder: Path, galleries: Mapping[str, Sequence[Sample]]) -> None:
    for name, gallery in galleries.items():
        source, _, target = name.partition(">")
        for number, (given, made, _) in enumerate(gallery, 1):
            stem = f"{target}-{number}" if source == "text" else f"{source}-to-text-{number}"
            prompt = given.data if source == target else b""
            _write(folder / f"{stem}{USUAL_SUFFIXES[made.modality]}", prompt + made.data, "--samples")


def _write(path: Path, content: bytes, option: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Name another place with {option}.") from error
