"""What RL achieves on arithmetic. Each takes minutes."""

import json
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import fmean

import pytest

import megatron_ernie
from megatron_ernie.config import read_config
from megatron_ernie.rl import run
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
    """In 32 tries. They are sums of six numbers, and SFT has seen at most four."""
    random, found = Random(0), []
    while len(found) < count:
        numbers = [random.randint(2, 15) for _ in range(6)]
        lines = [f"{total}+{n}={total + n}" for total, n in zip(accumulate(numbers), numbers[1:], strict=False)]
        prompt = "+".join(map(str, numbers)) + "=?"
        problem = {"prompt": prompt, "solution": "\n".join(lines), "answer": str(sum(numbers))}
        requests = [megatron_ernie.Request(prompt, seed=seed, max_tokens=50) for seed in range(32)]
        if not any(match(each.text, problem) for each in model.generate_all(requests)):
            found.append(problem)
    return found


@pytest.mark.xfail(reason="The tiny model fails at the last step too, which no hint gives. See docs/rl.md.")
def test_hints_bring_reward_on_problems_that_were_never_solved_and_then_end(example, tmp_path):
    hard = never_solved(megatron_ernie.load(example / "sft"), 16)
    (tasks := tmp_path / "hard.jsonl").write_text("".join(json.dumps(each) + "\n" for each in hard))
    data = f"model.init_from={example / 'sft'}", f"data.train={tasks}", f"data.valid={tasks}"
    sizes = "train.steps=100", "train.global_batch=8", "rl.max_tokens=50"
    lines = train(tmp_path / "run", *data, *sizes, "rl.hints={share: 1, decay: 0.85}")
    assert fmean(line["reward"] for line in lines[:10]) > 0.2 + lines[0]["valid/accuracy"]
    assert [line["hint_tokens"] for line in lines[-10:]] == [0] * 10
