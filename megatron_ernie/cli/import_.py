"""`ernie import`."""

from typing import Annotated

import typer

from megatron_ernie.cli.export import Out, export


def import_(
    source: Annotated[str, typer.Argument(metavar="HF_NAME_OR_FOLDER", help="A model on the hub, or its folder.")],
    out: Out,
) -> None:
    """Convert a Hugging Face ERNIE 4.5 or Llama model.

    Its tokenizer comes along, and its weights keep their dtype.
    """
    from megatron_ernie.checkpoint.export import check_free
    from megatron_ernie.checkpoint.huggingface import fetch_model

    check_free(out)
    export(fetch_model(source), out)
