"""`ernie export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from megatron_ernie.cli.options import Experts, ExpertsPerToken, Layers, ModelPath
from megatron_ernie.training.progress import Display

Out = Annotated[Path, typer.Argument(metavar="OUT", help="A new folder. It appears only once it is whole.")]


class Format(StrEnum):
    ERNIE = "ernie"
    HF = "hf"


def export(
    model: ModelPath,
    out: Out,
    format: Annotated[Format, typer.Option(help="hf: only the text model, for transformers.")] = Format.ERNIE,
    layers: Layers = None,
    experts: Experts = None,
    experts_per_token: ExpertsPerToken = None,
) -> None:
    """Write a model, or a sub-model of it, to a folder. It is self-contained, in safetensors and JSON."""
    from megatron_ernie.checkpoint.cut import cut_model
    from megatron_ernie.checkpoint.export import export_ernie, export_huggingface
    from megatron_ernie.checkpoint.stored import open_model

    stored = cut_model(open_model(model), layers, experts, experts_per_token)
    write = export_huggingface if format is Format.HF else export_ernie
    with Display(silent=False) as display:
        left_out = write(stored, out, display.working)
        display.say(f"Wrote {stored.settings.parameters(stored.vocab_size) / 1e6:,.2f}M parameters to {out}")
        if format is Format.HF and stored.settings.mtp_depth:
            display.say("The MTP weights are kept under Baidu's names. transformers' forward pass does not use them.")
        for part in left_out or ["nothing"] * (format is Format.HF):
            display.say(f"Left out: {part}.")
