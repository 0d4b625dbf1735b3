"""`ernie generate`. Standard output gets the texts, or the names of the files, and nothing else."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, cast

from typer import Option

from megatron_ernie.cli.options import Device, Ep, Experts, ExpertsPerToken, Layers, ModelPath, Precision, Tp
from megatron_ernie.cli.output import Output
from megatron_ernie.errors import UserError
from megatron_ernie.inference.request import Limits, Request
from megatron_ernie.sequence.shapes import Modality

Prompts = Annotated[
    Path | None, Option(metavar="FILE", help='A prompt a line, or .jsonl with a "prompt" key. Prints JSON lines.')
]
Inputs = Annotated[
    list[Path] | None, Option("--input", metavar="FILE", help="An image, video or sound to read first. May repeat.")
]
Out = Annotated[
    Path | None,
    Option(metavar="PATH", help="A file, or a folder for the media of --prompts. By default, media get a new name."),
]
MaxTokens = Annotated[int, Option(metavar="N", help="The most tokens of text, or frames of sound at 12.5 a second.")]
Guidance = Annotated[float, Option(metavar="G", help="How closely pictures follow the prompt. 1 turns guidance off.")]
Size = Annotated[str | None, Option(metavar="W:H|WxH", help="A picture's aspect ratio, or the pixels to resize it to.")]


def generate(
    model: ModelPath,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="The text to continue, draw or say.")] = None,
    prompts: Prompts = None,
    inputs: Inputs = None,
    chat: Annotated[bool, Option("--chat", help="Send inputs and prompt as a user's turn of a chat.")] = False,
    to: Annotated[str, Option(metavar="text|image|video|audio", help="What to generate.")] = "text",
    out: Out = None,
    max_tokens: MaxTokens = Request.max_tokens,
    temperature: Annotated[float, Option(metavar="T", help="0 takes the likeliest token.")] = Request.temperature,
    top_p: Annotated[float, Option(metavar="P", help="Sample from this much of the probability.")] = Request.top_p,
    seed: Annotated[int, Option(metavar="N", help="In a file, each prompt takes the next seed.")] = Request.seed,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text. May be repeated.")] = None,
    speculate: Annotated[bool, Option("--speculate", help="Draft tokens with the MTP head.")] = False,
    guidance: Guidance = Request.guidance,
    size: Size = None,
    frames: Annotated[int | None, Option(metavar="N", help="The frames of a video: 1 + 4n.")] = None,
    refiner: Annotated[Path | None, Option(metavar="DIR", help="Enlarge pictures with this refiner.")] = None,
    voice: Annotated[Path | None, Option(metavar="FILE", help="Speak with the voice of this recording.")] = None,
    layers: Layers = None,
    experts: Experts = None,
    experts_per_token: ExpertsPerToken = None,
    device: Device = "auto",
    precision: Precision = "auto",
    tp: Tp = 1,
    ep: Ep = 1,
    max_batch: Annotated[int, Option(metavar="N", help="Prompts that run at once.")] = Limits.max_batch,
    graphs: Annotated[bool, Option(help="Record decoding steps once, and replay them.")] = True,
) -> None:
    """Write, draw or speak from a prompt, or from a file of them. An input alone is captioned or transcribed.

    On several ranks: torchrun --nproc-per-node N -m megatron_ernie generate MODEL --ep N --prompt TEXT
    """
    first = Request(
        inputs=inputs or (), to=cast(Modality, to), max_tokens=max_tokens, temperature=temperature, top_p=top_p,
        stop=stop or (), speculate=speculate, guidance=guidance, size=size, frames=frames, refiner=refiner, voice=voice,
    )  # fmt: skip
    texts = [""] if inputs and prompt is None and prompts is None else _texts(prompt, prompts)
    requests = [replace(first, prompt=text, seed=seed + number) for number, text in enumerate(texts)]
    read = [path for path in (prompts, voice, *(inputs or ())) if path]
    output = Output(out, first.to, prompts is not None, model, read)
    from megatron_ernie.inference.model import load

    loaded = load(
        model, device=device, precision=precision, tp=tp, ep=ep, graphs=graphs, max_batch=max_batch,
        layers=layers, experts=experts, experts_per_token=experts_per_token,
    )  # fmt: skip
    results = loaded.generate_each(map(_as_chat, requests) if chat else requests)
    if loaded.mesh.world.leads:
        output.write(requests, results, loaded.max_length)
    else:
        for _ in results:
            pass


def _as_chat(request: Request) -> Request:
    content = [*({"path": file.path} for file in request.input_files), request.prompt]
    return replace(request, prompt="", inputs=(), messages=[{"role": "user", "content": content}])


def _texts(prompt: str | None, file: Path | None) -> list[str]:
    if file is None and prompt is not None:
        return [prompt]
    if file is None or prompt is not None:
        raise UserError("give either --prompt TEXT or --prompts FILE, or an --input FILE to describe.")
    if not (texts := _read_prompts(file)):
        raise UserError(f"{file} holds no prompt. Write one on each line.")
    return texts


def _read_prompts(file: Path) -> list[str]:
    from megatron_ernie.data.reading.decoding import open_text, to_utf8
    from megatron_ernie.data.reading.formats import Format, format_of
    from megatron_ernie.data.reading.lines import read_objects

    if format_of(file) is Format.JSON_LINES or file.suffix.lower() in (".json", ".ndjson"):
        records = list(read_objects(file, ["prompt"]))
        if where := next((where for where, record in records if not isinstance(record.get("prompt"), str)), None):
            raise UserError(f'{where} has no text under "prompt". Write {{"prompt": "..."}} on each line.')
        return [record["prompt"] for _, record in records]
    with open_text(file) as opened:
        to_utf8(text := opened.read(), file, 1)
    return [line for line in text.removeprefix("\ufeff").split("\n") if line.strip()]
