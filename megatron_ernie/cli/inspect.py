"""`ernie data inspect`."""

import json
from typing import Annotated, Any

import typer

from megatron_ernie.errors import UserError

_COLUMNS = {"documents": ",", "format": "", "width": "", "height": "", "frames": ",", "seconds": ".2f", "mean": ".3f"}
_WIDTHS = (9, 11, 6, 6, 7, 8, 5)
_COUNTED = ("tokens", "image", "video", "audio", "uncaptioned")


def inspect(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Raw or prepared data, as in data.train.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line, for each file.")] = False,
    text_key: Annotated[str, typer.Option(help="The JSON key or Parquet column that holds the text.")] = "text",
) -> None:
    """Show what each file holds, read and decoded as in training.

    Every bad file and every damaged record is named, and the exit status is then 2.
    """
    from megatron_ernie.data.inspection import inspect_files

    flawed = False

    def complain(error: UserError) -> None:
        nonlocal flawed
        flawed = True
        typer.echo(f"error: {error}", err=True)

    # Rows come as files are read, so the columns' widths are fixed.
    for number, finding in enumerate(each for path in paths for each in inspect_files(path, text_key, complain)):
        if number == 0 and not as_json:
            typer.echo(_line(list(_COLUMNS), "path"))
        typer.echo(json.dumps(finding) if as_json else _row(finding))
    if flawed:
        raise typer.Exit(2)


def _row(finding: dict[str, Any]) -> str:
    cells = ["" if finding.get(name) is None else format(finding[name], spec) for name, spec in _COLUMNS.items()]
    counts = ", ".join(f"{finding[name]:,} {name}" for name in _COUNTED if finding.get(name))
    caption = finding.get("caption") or ""
    note = f"({counts})" if counts else caption and repr(caption if len(caption) <= 60 else caption[:57] + "...")
    path = finding["path"]
    return _line(cells, f"{path if path.isprintable() else repr(path)}  {note}".rstrip())


def _line(cells: list[str], rest: str) -> str:
    return " ".join(cell.rjust(width) for cell, width in zip(cells, _WIDTHS, strict=True)) + "  " + rest
