"""What RL achieves on synthetic problems."""

import json
from pathlib import Path
from random import Random
from statistics import fmean

import pytest

from megatron_ernie.config import read_config
from megatron_ernie.rl import run
from megatron_ernie.rl.settings import RLConfig
from tests.support.training import read_metrics

pytestmark = pytest.mark.large

EXAMPLE = Path(__file__).parents[2] / "examples" / "tiny-rl.yaml"


def train(folder, *overrides):
    run.train(read_config(RLConfig, EXAMPLE, [f"run.dir={folder}", "logging.tensorboard=false", *overrides]))
    return read_metrics(folder)


def test_the_example_gains_eight_points_and_keeps_a_third_of_its_entropy(tmp_path):
    first, *_, last = train(tmp_path)
    assert last["valid/accuracy"] >= first["valid/accuracy"] + 0.08
    assert last["valid/entropy"] >= first["valid/entropy"] / 3


def write_locks(path, numbers):
    """A lock's code cannot be worked out, and is one of 4,096. The easy last step is to spell it in digits."""
    with path.open("w") as file:
        for number in numbers:
            code = "".join(Random(number).choices("abcd", k=6))
            answer = code.translate(str.maketrans("abcd", "1234"))
            print(json.dumps({"prompt": f"{number}?", "solution": f"{code}={answer}", "answer": answer}), file=file)
    return path


def test_hints_bring_reward_on_problems_that_were_never_solved_and_then_end(tmp_path):
    known, new = write_locks(tmp_path / "sft.jsonl", range(100, 9000)), write_locks(tmp_path / "new.jsonl", [71, 85])
    common = (
        f"data={{train: {new}, valid: {new}}}",
        "tokenizers.text.vocab_size=275",
        "model={layers: 2, dense_layers: 2, hidden: 64, heads: 2, kv_heads: 2, dense_width: 128}",
        f"sft={{data: {known}, steps: 300, warmup_steps: 20, global_batch: 4, lr: 3e-3}}",
        "rl.group=32",
        "rl.valid_samples=32",
        "rl.max_tokens=16",
        "train.steps=120",
        "train.global_batch=2",
    )
    hinted = train(tmp_path / "hinted", *common, "rl.hints={share: 0.5, decay: 0.4}")
    plain = train(tmp_path / "plain", *common, f"model.init_from={tmp_path / 'hinted' / 'sft'}", "train.stop_at=10")
    assert hinted[0]["valid/accuracy"] == 0
    assert fmean(line["reward"] for line in plain) < 0.01
    assert fmean(line["reward"] for line in hinted[:10]) > 0.2
    hints = [line["hint_tokens"] for line in hinted]
    assert hints == sorted(hints, reverse=True)
    assert hints[-10:] == [0] * 10
