"""`ernie plan`. tests/training/test_footprint.py compares its arithmetic with real ranks."""

import json
import sys
from itertools import product
from pathlib import Path

import pytest
import yaml

from megatron_ernie.analysis.planner.cluster import Cluster
from megatron_ernie.analysis.planner.search import Planner
from megatron_ernie.analysis.planner.subject import complete
from megatron_ernie.analysis.planner.trace import check
from megatron_ernie.cli.main import main
from megatron_ernie.config import read_config
from megatron_ernie.model.layout import AXES, check_layout
from megatron_ernie.parallel.schedule import Compute, build_schedule
from megatron_ernie.training.footprint.step import _fullest
from megatron_ernie.training.recipe import Recipe
from megatron_ernie.training.settings import Config
from tests.support.training import TINY, tiny_config

EXAMPLES = Path(__file__).parents[2] / "examples"
TRILLION = EXAMPLES / "trillion.yaml"


@pytest.fixture
def ernie(monkeypatch, capsys):
    def ernie(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["ernie", "plan", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output.err if status else output.out

    return ernie


def planner_for(config, gpus, memory_gib=79.2):
    return Planner(*complete(config), Cluster(gpus, "H100", 8, 400, memory_gib))


def assert_trace_agrees(trace):
    assert trace["estimated_peak"] == pytest.approx(trace["traced_peak"], rel=0.1)
    # The trace sends whole tokens, where the estimate takes the mean of random routing.
    assert trace["estimated_sent"] == pytest.approx(trace["traced_sent"], rel=1e-3)


def test_the_trillion_model_is_as_large_and_as_sparse_as_the_papers():
    config, vocab_size = complete(read_config(Config, TRILLION))
    total, active = (config.model.parameters(vocab_size, active) for active in (False, True))
    assert total > 1e12
    assert active < 0.03 * total
    assert config.model.modalities == ("text", "image", "video", "audio")


@pytest.mark.parametrize("gpus", [768, 3072, 12_288])
def test_the_papers_layout_fits_80_gb_at_all_three_lengths(gpus):
    config = read_config(Config, TRILLION)
    planner, stages = planner_for(config, gpus), Recipe(config).stages
    assert [stage.seq_len for stage in stages] == [8192, 32_768, 131_072]
    for stage in stages:
        plan = planner.fit(stage, stage.parallel)
        assert (plan.step.layout.tp, plan.step.layout.pp, plan.step.layout.ep) == (4, 12, 64)
        assert plan.peak < min(80e9, planner.usable)


def test_the_trace_of_the_papers_layout_agrees_on_the_rank_with_the_heads():
    config = read_config(Config, TRILLION)
    planner, stage = planner_for(config, 12_288), Recipe(config).stages[1]
    traced = check(planner.config, stage, planner.fit(stage, stage.parallel).step, index=11, most_passes=1)
    assert_trace_agrees(traced._asdict())


@pytest.mark.large
@pytest.mark.parametrize("gpus", [768, 3072, 12_288])
def test_the_whole_answer_for_the_trillion_model(ernie, gpus):
    plans = json.loads(ernie(TRILLION, "--gpus", gpus, "--json"))
    configured = [(plan["seq_len"], plan["tp"], plan["pp"], plan["ep"]) for plan in plans if plan["configured"]]
    assert configured == [(length, 4, 12, 64) for length in (8192, 32_768, 131_072)]
    traces = [plan["trace"] for plan in plans if plan["trace"]]
    assert len(traces) == 3
    for trace in traces:
        assert_trace_agrees(trace)


def test_plans_come_best_first_and_their_overrides_give_the_layout(ernie, tmp_path):
    """Neither the data nor the run folder exists."""
    stages = [{"steps": 1}, {"steps": 1, "seq_len": 4096, "parallel": {"pp": 2, "stage_layers": [1, 1]}}]
    sections = {"model": TINY["model"] | {"layers": 2}, "train": {"seq_len": 1024}, "stages": stages}
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(TINY | sections | {"parallel": {"ranks_per_node": 2}}))
    plans = json.loads(ernie(file, "--gpus", 4, "--top", 100, "--json", "tokenizers.text.vocab_size=300"))
    order = [(plan["stage"], plan["estimated_step_seconds"]) for plan in plans]
    assert order == sorted(order)
    assert [plan["stage"] for plan in plans if plan["configured"]] == [0, 1]
    for plan in plans:
        config = read_config(Config, file, plan["overrides"])
        layout = Recipe(config).stages[plan["stage"]].parallel
        check_layout(layout, config.model, 4)
        assert all(getattr(layout, axis) == plan[axis] for axis in AXES)
        assert layout.ranks_per_node == (None if plan["stage"] else 2)
        assert plan["tp"] * plan["pp"] * plan["cp"] * plan["dp"] == 4
        assert len(plan["memory_gib_by_pipeline_rank"]) == plan["pp"]
        assert plan["memory_gib"] == max(plan["memory_gib_by_pipeline_rank"])
        assert (plan["idle_share"] > 0) == (plan["bytes_sent"]["pp"] > 0) == (plan["pp"] > 1)
    assert_trace_agrees(plans[0]["trace"])


def test_the_text_calls_step_times_estimates_and_gives_their_assumptions(ernie):
    text = ernie(EXAMPLES / "ablation-3b.yaml", "--gpus", 1, "--card", "rtx 4090", "model.layers=2", "parallel.ep=2")
    assert "Step times are estimates" in text
    assert "Uneven routing" not in text
    assert "50% of 165 TFLOP/s" in " ".join(text.split())
    assert "Best: parallel.tp=1 parallel.pp=1 parallel.vp=1 parallel.cp=1 parallel.ep=1\n" in text
    assert "The config's layout cannot run here: parallel.ep=2" in text


def test_a_layout_that_only_just_fits_is_called_so(ernie):
    arguments = EXAMPLES / "ablation-3b.yaml", "--gpus", 1, "model.layers=2"
    (plan,) = json.loads(ernie(*arguments, "--json"))
    assert "may not fit the 100.00 MiB left" in ernie(*arguments, "--memory-gib", plan["memory_gib"] + 1.5 + 100 / 1024)


def test_a_tighter_card_gets_more_recomputation():
    config = read_config(Config, EXAMPLES / "ablation-3b.yaml", ["train.micro_batch=2"])
    plans = [planner_for(config, 1, gib).best(Recipe(config).stages[0], 1)[0] for gib in (79, 64, 60)]
    assert [plan.step.setup.memory.recompute for plan in plans] == ["none", "selective", "full"]
    assert plans[0].timing.seconds < plans[1].timing.seconds < plans[2].timing.seconds


def test_the_search_finds_what_trying_every_layout_finds():
    config = read_config(Config, EXAMPLES / "ablation-3b.yaml", ["train.micro_batch=4"])
    planner, stage = planner_for(config, 8, 24), Recipe(config).stages[0]
    every = [planner.fit(stage, layout) for layout in planner._layouts(stage)]
    fitting = sorted(plan.timing.seconds for plan in every if plan.peak <= planner.usable)
    assert 5 < len(fitting) < len(every)
    assert [plan.timing.seconds for plan in planner.best(stage, 5)] == fitting[:5]


def test_the_idle_share_is_that_of_the_bubble_where_stages_are_alike():
    model = {"layers": 8, "dense_layers": 0, "mtp_depth": 0}
    config = tiny_config(model=model, train={"global_batch": 8}, parallel={"pp": 4, "vp": 2})
    planner, stage = Planner(complete(config)[0], 1, Cluster(4, "H100", 8, 400, 79.2)), Recipe(config).stages[0]
    assert planner.fit(stage, stage.parallel).timing.idle == pytest.approx(3 / (2 * 8 + 3), abs=0.01)


def test_the_passes_in_flight_are_those_of_the_whole_schedule():
    for pp, vp, count in product((2, 3, 5), (1, 2, 3), (1, 4, 7, 26, 61)):
        for index, actions in enumerate(build_schedule(pp, vp, count)):
            held, most = 0, 0
            for action in (action for action in actions if isinstance(action, Compute)):
                held += -1 if action.backward else 1
                most = max(most, held)
            assert max(sum(passes) for _, passes in _fullest(index, pp, vp, count)) == most


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpus", 8], "the weights alone need at least 558."),
        (["--gpus", 128, "--stage", 0], "at 8,192 positions the leanest needs"),
        (["--gpus", 768, "--stage", 3], "whose last stage is 2"),
        (["--gpus", 770], "not a whole number of nodes"),
        (["--gpus", 768, "--card", "V100"], "nearest of H100"),
        (["--gpus", 768, "--card", "A100"], "the precision fp8 needs compute capability 8.9"),
        (["--gpus", 768, "--card", "A100", "train.precision=bf16"], "memory.fp8_activations needs compute capability"),
        (["--gpus", 768, "train.precision=fp32"], "memory.fp8_activations needs bf16"),
        (["--gpus", 768, "--network-gbit", 0], "--network-gbit is 0"),
        (["--gpus", 768, "tokenizers.audio.levels=32", "model.layers=24"], "32 levels needs a layer"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_the_reason(ernie, arguments, message):
    assert message in ernie(TRILLION, *arguments, status=2)


@pytest.mark.parametrize("name", ["tiny-rl.yaml", "gsm8k-rl.yaml"])
def test_an_rl_config_is_refused_as_one(ernie, name):
    assert "this config is for `ernie rl`" in ernie(EXAMPLES / name, "--gpus", 8, status=2)
