"""Which layouts can run a model on a number of ranks."""

import itertools
import math
from collections.abc import Iterator

from megatron_ernie.errors import UserError
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.parallel.settings import ParallelSettings

AXES = ("tp", "pp", "vp", "cp", "ep")


def layout_problem(layout: ParallelSettings, model: ModelSettings, ranks: int) -> str | None:
    """Why `layout` cannot work, or None if it can."""
    tp, pp, vp, cp, ep = (getattr(layout, axis) for axis in AXES)
    if ranks % (tp * pp * cp):
        return f"parallel.tp={tp} x parallel.pp={pp} x parallel.cp={cp} does not divide the number of ranks"
    if model.heads % tp:
        return f"parallel.tp={tp} does not divide model.heads={model.heads}"
    if model.kv_heads % tp and tp % model.kv_heads:
        return f"neither of parallel.tp={tp} and model.kv_heads={model.kv_heads} divides the other"
    if tp > model.dense_width:
        return f"parallel.tp={tp} is more than model.dense_width={model.dense_width}"
    if model.experts % ep:
        return f"parallel.ep={ep} does not divide model.experts={model.experts}"
    if ranks // pp % ep:
        return f"parallel.ep={ep} does not divide the ranks of a pipeline stage, which are {ranks // pp}"
    if vp > 1 and pp == 1:
        return f"parallel.vp={vp} needs parallel.pp above 1"
    if layout.stage_layers is None:
        if pp * vp > model.layers:
            return f"parallel.pp={pp} x parallel.vp={vp} makes more stages than model.layers={model.layers}"
    elif len(layout.stage_layers) != pp * vp or sum(layout.stage_layers) != model.layers:
        return f"parallel.stage_layers must be {pp * vp} numbers (pp x vp) that add up to model.layers={model.layers}"
    elif 0 in layout.stage_layers[1:-1]:
        return "in parallel.stage_layers only the first and the last stage may have no layer"
    return None


def valid_layouts(model: ModelSettings, ranks: int, virtual: set[int]) -> Iterator[ParallelSettings]:
    divisors = [count for count in range(1, ranks + 1) if ranks % count == 0]
    experts = [count for count in divisors if model.experts % count == 0]
    for tp, pp in itertools.product(divisors, divisors):
        if model.heads % tp == 0 and pp <= model.layers:
            for vp, cp, ep in itertools.product(sorted(virtual), divisors, experts):
                layout = ParallelSettings(tp=tp, pp=pp, vp=vp, cp=cp, ep=ep)
                if layout_problem(layout, model, ranks) is None:
                    yield layout


def check_layout(layout: ParallelSettings, model: ModelSettings, ranks: int, key: str = "parallel") -> None:
    """Refuse an impossible layout, and name the nearest ones that work. `key` is its place in the config."""
    if (problem := layout_problem(layout, model, ranks)) is None:
        return

    def changes(other: ParallelSettings) -> dict[str, int]:
        return {axis: getattr(other, axis) for axis in AXES if getattr(other, axis) != getattr(layout, axis)}

    def distance(other: ParallelSettings) -> tuple[int, float]:
        return len(changes(other)), sum(
            abs(math.log(new / getattr(layout, axis))) for axis, new in changes(other).items()
        )

    virtual = {1, layout.vp, *(model.layers // layout.pp // part or 1 for part in (1, 2))}
    nearest = sorted(valid_layouts(model, ranks, virtual), key=distance)
    nearest = [other for other in nearest if distance(other)[0] == distance(nearest[0])[0]][:3]
    reset = ["parallel.stage_layers=null"] * (layout.stage_layers is not None)
    options = [
        " ".join([f"parallel.{axis}={new}" for axis, new in changes(other).items()] + reset) for other in nearest
    ]
    needed = layout.least_ranks
    relaunch = f" Or start {needed} ranks with torchrun." if layout_problem(layout, model, needed) is None else ""
    message = f"{problem}. With {ranks} rank{'s' * (ranks > 1)}, use {', or '.join(options)}.{relaunch}"
    raise UserError(message.replace("parallel.", f"{key}."))
