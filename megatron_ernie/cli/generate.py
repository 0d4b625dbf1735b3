"""`ernie generate`. Standard output gets the continuations and nothing else."""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from megatron_ernie.cli.options import Device, Ep, ModelPath, Precision, Tp
from megatron_ernie.errors import UserError
from megatron_ernie.inference.request import Generation, Limits, Request


def generate(
    model: ModelPath,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="The text to continue.")] = None,
    prompts: Annotated[
        Path | None,
        Option(metavar="FILE", help='A prompt a line, or .jsonl with a "prompt" key. The output is JSON lines.'),
    ] = None,
    to: Annotated[str, Option(metavar="text", help="What to generate.")] = "text",
    out: Annotated[Path | None, Option(metavar="FILE", help="Write to this file instead of standard output.")] = None,
    max_tokens: Annotated[int, Option(metavar="N", help="The most tokens to add.")] = Request.max_tokens,
    temperature: Annotated[float, Option(metavar="T", help="0 takes the likeliest token.")] = Request.temperature,
    top_p: Annotated[float, Option(metavar="P", help="Sample from this much of the probability.")] = Request.top_p,
    seed: Annotated[int, Option(metavar="N", help="In a file, each prompt takes the next seed.")] = Request.seed,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text. May be repeated.")] = None,
    speculate: Annotated[bool, Option("--speculate", help="Draft tokens with the MTP head.")] = False,
    device: Device = "auto",
    precision: Precision = "auto",
    tp: Tp = 1,
    ep: Ep = 1,
    max_batch: Annotated[int, Option(metavar="N", help="Prompts that run at once.")] = Limits.max_batch,
    cuda_graphs: Annotated[bool, Option(help="Replay decoding steps as CUDA graphs on a GPU.")] = True,
) -> None:
    """Continue a prompt, or a file of them.

    On several ranks: torchrun --nproc-per-node N -m megatron_ernie generate MODEL --ep N --prompt TEXT
    """
    if to != "text":
        raise UserError(f"--to {to} is not possible: models write only text. Use --to text.")
    if out:
        _check_out(out, model, prompts)
    first = Request(
        "", max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed, stop=stop or (), speculate=speculate
    )
    requests = [replace(first, prompt=text, seed=seed + n) for n, text in enumerate(_texts(prompt, prompts))]
    from megatron_ernie.inference.model import load

    loaded = load(model, device=device, precision=precision, tp=tp, ep=ep, cuda_graphs=cuda_graphs, max_batch=max_batch)
    results = loaded.generate_each(requests)
    if loaded.mesh.world.leads:
        _write(zip(requests, results, strict=True), out, prompts is not None, loaded.max_length)
    else:
        list(results)


def _check_out(out: Path, model: Path, prompts: Path | None) -> None:
    if out.is_dir() or not out.parent.is_dir():
        raise UserError(f"--out {out} cannot be written. Name a file in a folder that exists.")
    is_prompts = prompts is not None and out.resolve() == prompts.resolve()
    in_model = out.suffix != ".txt" and out.parent.resolve().is_relative_to(model.resolve())
    if out.exists() and (is_prompts or in_model):
        raise UserError(f"--out {out} would replace the prompts or a file of the model. Name another file.")


def _texts(prompt: str | None, file: Path | None) -> list[str]:
    if file is None and prompt is not None:
        return [prompt]
    if file is None or prompt is not None:
        raise UserError("give either --prompt TEXT or --prompts FILE.")
    if not (texts := _read_prompts(file)):
        raise UserError(f"{file} holds no prompt. Write one on each line.")
    return texts


def _read_prompts(file: Path) -> list[str]:
    from megatron_ernie.data.files import Format, format_of
    from megatron_ernie.data.readers import read_records

    if format_of(file) is Format.JSON_LINES or file.suffix.lower() in (".json", ".ndjson"):
        records = list(read_records(file, ["prompt"]))
        if where := next((where for where, record in records if not isinstance(record.get("prompt"), str)), None):
            raise UserError(f'{where} has no text under "prompt". Write {{"prompt": "..."}} on each line.')
        return [record["prompt"] for _, record in records]
    try:
        return [line for line in file.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read {file} ({error}). Give --prompts a file of UTF-8 text.") from error


def _write(results: Iterable[tuple[Request, Generation]], out: Path | None, as_json: bool, max_length: int) -> None:
    """Write each result as it comes, and a summary to standard error."""
    totals, began = Counter[str](), time.perf_counter()
    with _writing(out), ExitStack() as files:
        target = sys.stdout
        for request, result in results:
            # Opened late, so that a refused prompt leaves an existing file as it was.
            if out and not totals:
                target = files.enter_context(out.open("w", encoding="utf-8"))
            record = {"prompt": request.prompt, "text": result.text, "finish_reason": result.finish_reason}
            line = json.dumps(record, ensure_ascii=False) if as_json else result.text
            # A prompt may hold a lone surrogate, which only JSON's escape can spell.
            print(line.encode(errors="backslashreplace").decode(), file=target, flush=True)
            totals.update(tokens=len(result.token_ids), drafted=result.drafted, accepted=result.accepted)
            totals[result.finish_reason] += 1
    summary = f"{totals['tokens']:,} tokens at {totals['tokens'] / (time.perf_counter() - began):,.0f} a second."
    if totals["drafted"]:
        summary += f" {totals['accepted'] / totals['drafted']:.0%} of {totals['drafted']:,} drafts were accepted."
    for reason, limit in (("max_tokens", "--max-tokens"), ("max_length", f"the model's max_length of {max_length:,}")):
        if totals[reason]:
            summary += f" {f'{totals[reason]:,} stopped' if as_json else 'Stopped'} at {limit}."
    print(summary, file=sys.stderr)


@contextmanager
def _writing(out: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if out is None:
            raise
        raise UserError(f"--out {out} cannot be written ({error.strerror}). Name another file.") from error
