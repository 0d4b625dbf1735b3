"""The paper's ablations of elastic depth, width and sparsity, against plain training, at the size of a config.

python examples/elastic_ablations.py examples/elastic.yaml --seed 0 --seed 1 [--joint] [key=value ...]

Each training is a run under the config's run.dir, so the same command again resumes. It also runs under torchrun.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from statistics import fmean
from typing import Annotated, Any

import typer

from megatron_ernie.analysis.family import Cut, measure_cuts
from megatron_ernie.analysis.validation import Validation
from megatron_ernie.checkpoint.manifest import step_of
from megatron_ernie.cli.options import ConfigFile, Overrides
from megatron_ernie.config import read_config
from megatron_ernie.errors import UserError
from megatron_ernie.files import write_atomically
from megatron_ernie.inference.model import load
from megatron_ernie.parallel.world import World, join_world
from megatron_ernie.training import run
from megatron_ernie.training.progress import Display
from megatron_ernie.training.recipe import Recipe
from megatron_ernie.training.settings import Config

Shares = tuple[float, float, float]
"""Of the layers, the experts and the top-k."""

CUTS: dict[str, list[Shares]] = {
    "depth": [(0.75, 1, 1)],
    "width": [(1, 0.5, 1)],
    "sparsity": [(1, 1, 0.5), (1, 1, 0.25), (1, 1, 0.125)],
}
WHOLE, ALL_THREE = (1, 1, 1), (0.75, 0.5, 0.25)


def ablate(
    config: ConfigFile,
    overrides: Overrides = None,
    seed: Annotated[list[int] | None, typer.Option(min=0, help="May repeat. By default, the config's.")] = None,
    joint: Annotated[bool, typer.Option(help="One model that is elastic in all three, not one for each.")] = False,
) -> None:
    """Train the plain and the elastic models, cut them alike, and compare their validation losses."""
    base = read_config(Config, config, overrides or ())
    if not (base.data.valid or base.data.valid_fraction):
        raise UserError("the ablations compare validation losses. Set data.valid or data.valid_fraction.")
    every_cut = [WHOLE, *(shares for each in CUTS.values() for shares in each), ALL_THREE]
    elastic = {"elastic": every_cut} if joint else {name: [WHOLE, *shares] for name, shares in CUTS.items()}
    rows = []
    with join_world() as world, redirect_stdout(sys.stderr):
        for number in dict.fromkeys(seed or [base.run.seed]):
            plain = _train_and_cut(_variant(base, "plain", number), every_cut, world)
            for name, shares in elastic.items():
                for cut, losses in _train_and_cut(_variant(base, name, number), shares, world).items():
                    about = {"training": name, "seed": number, "model": str(cut), **cut._asdict()}
                    rows.append(about | {"plain": plain[cut], "elastic": losses})
    if world.leads:
        file = base.run.dir / ("ablations-joint.json" if joint else "ablations.json")
        write_atomically(file, json.dumps({"version": 1, "rows": rows}, indent=2) + "\n")
        print("\n".join(_table(rows)))
        print(f"Wrote {file}", file=sys.stderr)


def _variant(base: Config, name: str, seed: int) -> Config:
    """It differs from the others of its seed in nothing but `elastic`."""
    off = {f"{other}_chance": 0.0 for other in CUTS if name in CUTS and other != name}
    elastic = base.elastic.model_copy(update={"enabled": name != "plain", **off})
    place = base.run.model_copy(update={"dir": base.run.dir / f"{name}-seed{seed}", "seed": seed})
    return base.model_copy(update={"run": place, "elastic": elastic})


def _train_and_cut(config: Config, shares: Sequence[Shares], world: World) -> dict[Cut, dict[str, float]]:
    run.train(config)
    recipe, folder = Recipe(config), config.run.dir
    last = recipe.stages[-1]
    model = load(folder, device=config.run.device, tp=last.parallel.tp, ep=last.parallel.ep)
    if (step := step_of(model.stored.folder)) != recipe.total_steps:
        raise UserError(
            f"{folder} is at step {step:,}, and the config has {recipe.total_steps:,}. Models are compared at their "
            "end: run again without train.stop_at, or in another run.dir."
        )
    positions = config.train.valid_sequences and config.train.valid_sequences * last.seq_len
    with Display(silent=not world.leads) as display:
        batches = Validation(model, config.data, last.seq_len, positions, display.working).batches
        return measure_cuts(model, batches, [Cut.of(model.settings, *each) for each in shares], display.working)


def _table(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Losses are means over the seeds."""
    yield "| training | model | loss | plain | elastic | change | change by seed |"
    yield "| --- | --- | --- | ---: | ---: | ---: | --- |"
    for training, model in dict.fromkeys((row["training"], row["model"]) for row in rows):
        seeds = [row for row in rows if (row["training"], row["model"]) == (training, model)]
        for modality in seeds[0]["plain"]:
            pairs = [(row["plain"][modality], row["elastic"][modality]) for row in seeds]
            plain, elastic = map(fmean, zip(*pairs, strict=True))
            each = ", ".join(f"{after / before - 1:+.1%}" for before, after in pairs)
            change = f"{elastic / plain - 1:+.1%}"
            yield f"| {training} | {model} | {modality} | {plain:.3f} | {elastic:.3f} | {change} | {each} |"


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(ablate)
    try:
        app()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
