"""`ernie example`. In a checkout, megatron_ernie/examples is a link to examples/, and a wheel holds a copy."""

from importlib.resources import files
from pathlib import PurePath
from typing import Annotated

from typer import Argument, echo

from megatron_ernie.errors import UserError


def example(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Without one, the examples are listed.")] = None,
) -> None:
    """Print an example config, or list them. To save one: ernie example tiny > tiny.yaml"""
    folder = files("megatron_ernie") / "examples"
    # The commands in their comments then name the saved copies.
    texts = {
        file.name: file.read_text(encoding="utf-8").replace("examples/", "")
        for file in sorted(folder.iterdir(), key=lambda file: PurePath(file.name).stem)
        if file.is_file() and not file.name.startswith(".")
    }
    if name is None:
        width = max(map(len, texts))
        echo("\n".join(f"{file:<{width}}  {_first_sentence(text)}" for file, text in texts.items()))
    elif file := next((file for file in texts if name in (file, PurePath(file).stem)), None):
        echo(texts[file], nl=False)
    else:
        raise UserError(f"there is no example {name}. The choices are {', '.join(texts)}.")


def _first_sentence(text: str) -> str:
    line = next(line for line in text.splitlines() if not line.startswith("#!"))
    return line.strip('#" ').partition(". ")[0].partition(":  ")[0].rstrip(".:")
