"""`ernie report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megatron_ernie.cli.options import Device, Ep, Precision, Tp
from megatron_ernie.errors import UserError

Data = Annotated[
    list[str] | None, Option(metavar="PATH", help="Texts or media, in place of the run's validation data. May repeat.")
]
Positions = Annotated[int, Option(min=1, metavar="N", help="Validation positions for routing and sub-models.")]


def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder. It may still be training.")],
    data: Data = None,
    samples: Annotated[Path | None, Option(metavar="DIR", help="Also leave the generated samples here.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="The page. By default, RUN/report.html.")] = None,
    positions: Positions = 32768,
    device: Device = "auto",
    precision: Precision = "auto",
    tp: Tp = 1,
    ep: Ep = 1,
) -> None:
    """Show a run on one page. It has curves, samples, routing and sub-models, and needs no network to be read."""
    from megatron_ernie.analysis.report.history import History

    history = History(run)
    out = out or history.folder.path / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out} is no name for a page. Give a file that ends in .html.")
    if "" in (data or ()):
        raise UserError("--data is empty. Give a file, folder, glob or Megatron prefix.")
    from megatron_ernie.analysis.report.write import write_report

    write_report(history, out, samples, data or (), positions, device=device, precision=precision, tp=tp, ep=ep)
