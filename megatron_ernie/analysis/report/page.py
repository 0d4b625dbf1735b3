"""From the findings to HTML. The template escapes every value, so the user's text stays text."""

from base64 import b64encode
from importlib.resources import files

import jinja2
import numpy as np

from megatron_ernie.analysis.report import plots
from megatron_ernie.analysis.report.history import History
from megatron_ernie.analysis.report.samples import GALLERIES
from megatron_ernie.analysis.report.study import Study
from megatron_ernie.model.layout import AXES
from megatron_ernie.sequence.shapes import MODALITIES

MEDIA_TYPES = {"plot": "image/svg+xml", "image": "image/png", "video": "video/mp4", "audio": "audio/wav"}
NAMED_STEPS = 20


def render_page(history: History, study: Study | None) -> bytes:
    """Without a study, the page has only what the metrics tell."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"uri": _data_uri, "short": _short}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    routing, family = study and study.routing, study.family if study else {}
    with plots.styled():
        drawn = {
            "losses": list(plots.loss_plots(history)),
            "speeds": list(plots.metric_plots(history, plots.SPEEDS)),
            "rewards": list(plots.metric_plots(history, plots.REWARDS)),
            "routing": list(plots.routing_plots(routing, study.settings.dense_layers)) if study and routing else [],
            "sizes": [plots.size_plot(name, members) for name, members in family.items()],
        }
    page = template.render(
        name=history.folder.path.resolve().name,
        history=history,
        study=study,
        figures=_figures(history, study),
        facts=_facts(history, study),
        plots=drawn,
        members=sorted({each.cut: each for line in family.values() for each in line}.values(), reverse=True),
        titles={name: title for name, (title, _) in GALLERIES.items()},
    )
    return page.encode(errors="replace")  # A path need not be UTF-8.


def _figures(history: History, study: Study | None) -> dict[str, str]:
    curves, figures = history.curves, {}
    if study:
        total, active = (study.settings.parameters(study.vocab_size, active) for active in (False, True))
        figures[f"parameters, {_short(active)} active"] = _short(total)
    if "tokens" in curves:
        figures["tokens trained"] = _short(curves["tokens"].values[-1])
    if "tokens_per_s" in curves:
        figures["tokens a second, median"] = _short(np.median(curves["tokens_per_s"].values))
    for name in MODALITIES:
        if curve := curves.get(f"valid/loss/{name}"):
            figures[f"{name} validation loss, step {curve.steps[-1]:,.0f}"] = f"{curve.values[-1]:.3f}"
    return figures


def _facts(history: History, study: Study | None) -> dict[str, str]:
    config, model = history.config, history.config.model
    experts = f"top-{model.experts_per_token} of {model.experts} experts of width {model.expert_width:,}"
    facts = {
        "Model": f"{model.layers} layers of width {model.hidden:,}, {experts}",
        "Elastic training": "on" if config.elastic.enabled else "off",
        "Training data": ", ".join(source.path for source in config.data.train),
        "Validation data": ", ".join(source.path for source in config.data.valid)
        or (f"{100 * config.data.valid_fraction:g}% of the training data" if config.data.valid_fraction else "none"),
    }
    for stage in history.recipe.stages:
        layout = [f"{axis.upper()}{degree}" for axis in AXES if (degree := getattr(stage.parallel, axis)) > 1]
        size = f"{len(stage.steps):,} steps of {stage.global_batch:,} sequences of {stage.seq_len:,}"
        facts[f"Stage {stage.number}" if config.stages else "Recipe"] = ", ".join([size, f"rate {stage.lr:g}", *layout])
    if skipped := history.skipped:
        named = ", ".join(map(str, skipped[:NAMED_STEPS])) + ", …" * (len(skipped) > NAMED_STEPS)
        facts["Skipped steps"] = f"{len(skipped):,}, which the curves leave out: {named}"
    if study:
        facts["Checkpoint"] = f"step {study.step:,}, which the samples, the routing and the sub-models come from"
    return facts


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:{MEDIA_TYPES[kind]};base64,{b64encode(content).decode()}"


def _short(count: float) -> str:
    """Three digits, such as 12.3M."""
    rounded = float(f"{count:.3g}")
    power = sum(rounded >= 1000**each for each in range(1, 5))
    return f"{rounded / 1000**power:g}{['', 'k', 'M', 'B', 'T'][power]}"
