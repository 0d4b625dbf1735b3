"""`ernie plan`."""

import json
import math
from typing import Annotated, Any

from pydantic import model_validator
from typer import Option

from megatron_ernie.cli.options import ConfigFile, Overrides, read_run_config
from megatron_ernie.errors import UserError
from megatron_ernie.training.recipe import Recipe
from megatron_ernie.training.settings import Config

MAX_GPUS = 2**17


class _Planned(Config):
    @model_validator(mode="before")
    @classmethod
    def _refuse_rl(cls, sections: dict[str, Any]) -> dict[str, Any]:
        if "rl" in sections or "sft" in sections:
            raise ValueError(
                "this config is for `ernie rl`, and the planner knows neither its samplers nor the sizes of its "
                "batches. For the trainer's share alone, plan a copy without the sections rl and sft."
            )
        return sections


def plan(
    config: ConfigFile,
    gpus: Annotated[int, Option(metavar="N", min=1, max=MAX_GPUS, help="The GPUs of all nodes together.")],
    overrides: Overrides = None,
    card: Annotated[str, Option(metavar="NAME", help="H100, H200, H800, A100, B200, L40S or RTX4090.")] = "H100",
    memory_gib: Annotated[float | None, Option(metavar="GIB", help="A GPU's memory, if not the usual.")] = None,
    gpus_per_node: Annotated[int, Option(metavar="N", min=1, help="The GPUs that share fast links.")] = 8,
    network_gbit: Annotated[float, Option(metavar="GBIT", help="Gbit/s between nodes, for each GPU.")] = 400,
    stage: Annotated[int | None, Option(metavar="N", min=0, help="Plan only this stage, from 0.")] = None,
    top: Annotated[int, Option(metavar="N", min=1, help="How many layouts to list for each stage.")] = 8,
    as_json: Annotated[bool, Option("--json", help="Print a list of objects, by stage and best first.")] = False,
) -> None:
    """List the layouts that fit a cluster. It estimates memory, traffic and step time, and needs no GPU or data."""
    settings = read_run_config(_Planned, config, overrides)
    stages = Recipe(settings).stages
    if stage is not None and stage >= len(stages):
        raise UserError(f"--stage {stage} is not in {config}, whose last stage is {len(stages) - 1}.")
    for option, value in (("--memory-gib", memory_gib), ("--network-gbit", network_gbit)):
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"{option} is {value:g}, and must be above 0.")
    if gpus > gpus_per_node and gpus % gpus_per_node:
        raise UserError(f"--gpus {gpus} is not a whole number of nodes of {gpus_per_node}. Set --gpus-per-node.")
    from megatron_ernie.analysis.planner.answer import Answer
    from megatron_ernie.analysis.planner.cluster import CARDS, Cluster, find_card

    name = find_card(card)
    cluster = Cluster(gpus, name, gpus_per_node, network_gbit, memory_gib or CARDS[name].memory_gib)
    answer = Answer(settings, cluster, stages if stage is None else [stages[stage]], top)
    print(json.dumps(list(answer.records()), indent=2) if as_json else answer.text())
