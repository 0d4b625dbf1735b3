"""What RL achieves on arithmetic. Each takes minutes."""

import json
from pathlib import Path
from statistics import fmean

import pytest

import megatron_ernie
from megatron_ernie.config import read_config
from megatron_ernie.rl import arithmetic, run
from megatron_ernie.rl.rewards import match
from megatron_ernie.rl.settings import RLConfig
from tests.support.training import read_metrics

pytestmark = pytest.mark.large

EXAMPLE = Path(__file__).parents[2] / "examples" / "tiny-rl.yaml"


def train(folder, *overrides):
    run.train(read_config(RLConfig, EXAMPLE, [f"run.dir={folder}", "logging.tensorboard=false", *overrides]))
    return read_metrics(folder)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("example"))
    return folder


def test_the_example_gains_eight_points_and_keeps_a_third_of_its_entropy(example):
    first, *_, last = read_metrics(example)
    assert last["valid/accuracy"] >= first["valid/accuracy"] + 0.08
    assert last["valid/entropy"] >= first["valid/entropy"] / 3


def never_solved(model, count):
    """Problems of several steps, in 32 tries."""
    found = []
    for problem in (each for each in arithmetic.problems([]) if "\n" in each["solution"]):
        requests = [megatron_ernie.Request(problem["prompt"], seed=seed, max_tokens=40) for seed in range(32)]
        if not any(match(each.text, problem) for each in model.generate_each(requests)):
            found.append(problem)
        if len(found) == count:
            break
    return found


def test_hints_bring_reward_on_problems_that_were_never_solved_and_then_end(example, tmp_path):
    hard = never_solved(megatron_ernie.load(example / "sft"), 32)
    (tasks := tmp_path / "hard.jsonl").write_text("".join(json.dumps(each) + "\n" for each in hard))
    common = f"model.init_from={example / 'sft'}", f"data.train={tasks}", f"data.valid={tasks}"
    common += "train.steps=120", "train.global_batch=8", "schedule={warmup_steps: 5}"
    hinted = train(tmp_path / "hinted", *common, "rl.hints={share: 1, decay: 0.8}")
    plain = train(tmp_path / "plain", *common)
    assert fmean(line["reward"] for line in hinted[:10]) > 0.2 + fmean(line["reward"] for line in plain[:10])
    assert [line["hint_tokens"] for line in hinted[-10:]] == [0] * 10
    assert hinted[-1]["valid/accuracy"] > plain[-1]["valid/accuracy"]
