"""Where the results of `ernie generate` go, and what it says about them."""

import itertools
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from megatron_ernie.errors import UserError
from megatron_ernie.inference.request import USUAL_SUFFIXES, Generation, Request, check_name
from megatron_ernie.media.file import modality_of
from megatron_ernie.sequence.shapes import SAMPLE_RATE, Modality


class Output:
    """Making it checks that the results can be written, and that they replace nothing which the command reads."""

    def __init__(self, out: Path | None, to: Modality, many: bool, model: Path, read: Iterable[Path]) -> None:
        self.out, self.to, self.many = out, to, many
        if out and many and to != "text":
            _check_folder(out)
        elif out:
            check_name(out, to)
            _check_file(out, model, read)
        elif to != "text" and not _is_writable(Path()):
            raise UserError(f"the working folder cannot be written. Give --out a place for the {to}.")

    def write(self, requests: list[Request], results: Iterable[Generation], max_length: int) -> None:
        """Write each result as it comes, and a summary to standard error."""
        totals, began, said = Counter[str](), time.perf_counter(), set[str]()
        text_file = self.out if self.to == "text" else None
        with _writing(text_file), ExitStack() as files:
            target = sys.stdout
            for number, (request, result) in enumerate(zip(requests, results, strict=True), 1):
                # Opened late, so that a refused prompt leaves an existing file as it was.
                if text_file and number == 1:
                    target = files.enter_context(text_file.open("w", encoding="utf-8"))
                key, line = self._keep(result, f"{number:0{len(str(len(requests)))}}")
                if self.many:
                    record = {"prompt": request.prompt, key: line, "finish_reason": result.finish_reason}
                    line = json.dumps(record, ensure_ascii=False)
                # A prompt may hold a lone surrogate, which only JSON's escape can spell.
                print(line.encode(errors="backslashreplace").decode(), file=target, flush=True)
                for note in (note for note in result.notes if note not in said):
                    print(note, file=sys.stderr)
                    said.add(note)
                totals.update(_count(result))
        print(self._summary(totals, time.perf_counter() - began, max_length), file=sys.stderr)

    def _keep(self, result: Generation, number: str) -> tuple[str, str]:
        """The text, or the name of the file that the result is now in."""
        if self.to == "text":
            return "text", result.text
        self.out = self.out or _claim_name(self.to, self.many)
        path = self.out / f"{number}{USUAL_SUFFIXES[self.to]}" if self.many else self.out
        result.save(path)
        return "file", str(path)

    def _summary(self, totals: Counter[str], seconds: float, max_length: int) -> str:
        if self.to == "text":
            summary = f"{totals['tokens']:,} tokens at {totals['tokens'] / seconds:,.0f} a second."
        elif self.to == "audio":
            summary = f"{totals['samples'] / SAMPLE_RATE:,.2f} seconds of sound in {seconds:,.2f} seconds."
        else:
            summary = f"{totals['end']:,} {self.to}{'s' * (totals['end'] > 1)} in {seconds:,.2f} seconds."
        if totals["drafted"]:
            summary += f" {totals['accepted'] / totals['drafted']:.0%} of {totals['drafted']:,} drafts were accepted."
        limits = {"max_tokens": "--max-tokens", "max_length": f"the model's max_length of {max_length:,}"}
        for reason, limit in limits.items():
            if totals[reason]:
                summary += f" {f'{totals[reason]:,} stopped' if self.many else 'Stopped'} at {limit}."
        return summary


def _count(result: Generation) -> dict[str, int]:
    samples = 0 if result.sound is None else len(result.sound)
    drafts = {"drafted": result.drafted, "accepted": result.accepted}
    return {"tokens": len(result.token_ids), "samples": samples, result.finish_reason: 1, **drafts}


def _claim_name(to: Modality, folder: bool) -> Path:
    """Make a folder or an empty file of a new name, which another command that runs beside this one cannot get."""
    names = (Path(f"{to}-{number}{'' if folder else USUAL_SUFFIXES[to]}") for number in itertools.count(1))
    while True:
        name = next(names)
        with _writing(name), suppress(FileExistsError):
            name.mkdir() if folder else name.touch(exist_ok=False)
            return name


def _check_folder(out: Path) -> None:
    with _writing(out):
        if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
            raise UserError(f"--out {out} already exists. For the files of --prompts, name a new or empty folder.")
    if not _is_writable(out if out.is_dir() else out.parent):
        raise UserError(f"--out {out} cannot be made. Name a new folder inside one that exists and can be written.")


def _check_file(out: Path, model: Path, read: Iterable[Path]) -> None:
    with _writing(out):
        in_place = out.exists() and not modality_of(out)  # Media are written beside their name, and then renamed.
        if out.is_dir() or not (os.access(out, os.W_OK) if in_place else _is_writable(out.parent)):
            raise UserError(f"--out {out} cannot be written. Name a file in a folder that exists and can be written.")
        if not out.exists():
            return
        if any(os.path.exists(path) and out.samefile(path) for path in read):  # noqa: PTH110 (this one never raises)
            raise UserError(f"--out {out} would replace the prompts, an input or the voice. Name another file.")
    if in_place and out.suffix != ".txt" and out.parent.resolve().is_relative_to(model.resolve()):
        raise UserError(f"--out {out} would replace a file of the model. Name another file.")


def _is_writable(folder: Path) -> bool:
    return folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)


@contextmanager
def _writing(out: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if out is None:
            raise
        raise UserError(f"--out {out} cannot be written ({error.strerror}). Name another file.") from error
