"""The command line. A command imports torch only once its config has been read."""

import logging
import os
import sys
import time
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from megatron_ernie.cli.evaluate import evaluate, lm_eval
from megatron_ernie.cli.example import example
from megatron_ernie.cli.export import export
from megatron_ernie.cli.generate import generate
from megatron_ernie.cli.import_ import import_
from megatron_ernie.cli.inspect import inspect
from megatron_ernie.cli.plan import plan
from megatron_ernie.cli.prepare import prepare
from megatron_ernie.cli.report import report
from megatron_ernie.cli.rl import rl
from megatron_ernie.cli.serve import serve
from megatron_ernie.cli.train import train, train_refiner, train_tokenizer
from megatron_ernie.errors import UserError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"megatron-ernie {version('megatron-ernie')}")
        raise typer.Exit


@app.callback()
def ernie(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Train ultra-sparse mixtures of experts in the manner of ERNIE 5.0.

    To begin: ernie example tiny > tiny.yaml && ernie train tiny.yaml
    """


tokenizer_app = typer.Typer(no_args_is_help=True, help="Train tokenizers, or serve them to trainers.")
data_app = typer.Typer(no_args_is_help=True, help="Look at data, or clean and tokenize it beforehand.")
refiner_app = typer.Typer(no_args_is_help=True, help="Train the model that enlarges generated pictures.")
app.add_typer(tokenizer_app, name="tokenizer")
app.add_typer(refiner_app, name="refiner")
refiner_app.command("train")(train_refiner)
tokenizer_app.command("train")(train_tokenizer)
app.add_typer(data_app, name="data")
data_app.command()(inspect)
data_app.command()(prepare)
tokenizer_app.command()(serve)

app.command()(example)
app.command()(train)
app.command()(rl)
app.command("import")(import_)
app.command()(export)
app.command()(plan)
app.command()(generate)
app.command("eval")(evaluate)
app.command()(report)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(lm_eval)


def main() -> None:
    leads_node = os.environ.get("LOCAL_RANK", "0") == "0"
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING if leads_node else logging.ERROR)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Its warning of a lost node is a page of C++ frames.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's comes before our own refusal.
    try:
        app(prog_name="ernie")
    except UserError as error:
        if not leads_node:
            time.sleep(10)  # If the node's first rank has met it too, torchrun ends this one first: one message.
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
