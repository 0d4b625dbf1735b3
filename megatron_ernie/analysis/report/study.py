"""All that the report learns by running the model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_ernie.analysis.family import Cut, measure_cuts
from megatron_ernie.analysis.report.history import History
from megatron_ernie.analysis.report.samples import Sample, make_samples
from megatron_ernie.analysis.routing import Routing, measure_routing
from megatron_ernie.analysis.validation import Validation
from megatron_ernie.checkpoint.cut import cut_model
from megatron_ernie.checkpoint.manifest import step_of
from megatron_ernie.data.corpus import Progress
from megatron_ernie.data.settings import SourceSettings
from megatron_ernie.errors import UserError
from megatron_ernie.inference.model import Model
from megatron_ernie.model.settings import ModelSettings

log = logging.getLogger(__name__)

LONGEST_SEQUENCE = 8192
DIMENSIONS: dict[str, list[tuple[float, float, float]]] = {
    "Fewer layers": [(0.5, 1, 1), (0.75, 1, 1)],
    "Fewer experts": [(1, 0.25, 1), (1, 0.5, 1), (1, 0.75, 1)],
    "A lower top-k": [(1, 1, 0.125), (1, 1, 0.25), (1, 1, 0.5)],
    "All three": [(0.5, 0.25, 0.25), (0.75, 0.5, 0.25), (0.75, 0.75, 0.5)],
}
"""The sub-models' shares of the layers, the experts and the top-k."""


class Member(NamedTuple):
    cut: Cut
    parameters: int
    active: int
    losses: dict[str, float]


@dataclass
class Study:
    step: int
    settings: ModelSettings
    vocab_size: int
    lack: str = ""
    """Why there is no validation data."""
    positions: int = 0
    routing: Routing | None = None
    family: dict[str, list[Member]] = field(default_factory=dict)
    """For each of `DIMENSIONS` that can be cut, from the smallest up to the whole model."""
    galleries: dict[str, list[Sample]] = field(default_factory=dict)


def study_model(model: Model, history: History, data: Sequence[str], positions: int, progress: Progress) -> Study:
    """On `data`, or else on the run's validation data. All ranks call it."""
    settings, source, validation = model.settings, history.config.data, None
    study = Study(step_of(model.stored.folder), settings, model.stored.vocab_size)
    if data:
        source = source.model_copy(update={"valid": tuple(SourceSettings(path=path) for path in data)})
    try:
        validation = Validation(model, source, min(model.max_length, LONGEST_SEQUENCE), positions, progress)
    except UserError as error:
        if data:
            raise UserError(str(error).replace("data.valid", "--data")) from error
        study.lack = str(error)
        log.warning("%s The report has no routing and no sub-models: for those, give --data.", error)
    if validation:
        study.positions = sum(int(batch.real.sum()) for batch in validation.batches)
        if settings.dense_layers < settings.layers:
            study.routing = measure_routing(model, validation.batches)
        study.family = _family(model, validation, progress)
    trained = [name for name in settings.modalities if f"loss/{name}" in history.curves]
    study.galleries = make_samples(model, validation, model.mesh.world.share(trained), progress)
    return study


def _family(model: Model, validation: Validation, progress: Progress) -> dict[str, list[Member]]:
    lines = {
        name: list(dict.fromkeys(Cut.of(model.settings, *each) for each in [*shares, (1, 1, 1)]))
        for name, shares in DIMENSIONS.items()
    }
    losses = measure_cuts(model, validation.batches, [cut for cuts in lines.values() for cut in cuts], progress)

    def member(cut: Cut) -> Member:
        settings, vocab_size = cut_model(model.stored, *cut).settings, model.stored.vocab_size
        return Member(cut, settings.parameters(vocab_size), settings.parameters(vocab_size, active=True), losses[cut])

    return {name: [member(cut) for cut in cuts] for name, cuts in lines.items() if len(cuts) > 1}
