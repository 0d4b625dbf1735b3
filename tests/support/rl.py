"""A tiny RL run, and its parts to take hold of."""

import json
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import torch
import yaml

from benchmarks.ranks import PRELOAD
from megatron_ernie.checkpoint.export import export_ernie
from megatron_ernie.checkpoint.stored import StoredModel
from megatron_ernie.config import read_config
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.parallel.world import World
from megatron_ernie.rl import run
from megatron_ernie.rl.launch import open_launch
from megatron_ernie.rl.settings import RLConfig
from megatron_ernie.rl.tasks import Tasks
from megatron_ernie.tokenizers.bpe import BpeTokenizer
from megatron_ernie.tokenizers.bundle import Tokenizers
from megatron_ernie.training.loop.state import State
from megatron_ernie.training.progress import Display
from tests.support.media_model import RandomWeights
from tests.support.training import TINY

PRELOAD.extend(["pytest", __name__])

FUNCTIONS = """
import os, subprocess, sys, time

def parity(response, task):
    print("what a reward prints does no harm")
    return sum(map(ord, response)) % 2 + task.get("bonus", 0)

def echo(turn, task):
    return f" {task['answer']} "

def raises(response, task):
    return parity(response, task) / (task["answer"] != "3")

def hangs(response, task):
    time.sleep(1000 * (task["answer"] == "3"))
    return parity(response, task)

def spins(response, task):
    subprocess.Popen(["sleep", "100"])
    print("spinning", file=sys.stderr, flush=True)
    return sum(range(10**10))  # It never lets another thread run.

def signalled_once(response, task):
    if not os.path.exists("signalled"):
        open("signalled", "w").close()
        os.killpg(0, task["signal"])
    return 1

def exits(response, task):
    return os._exit(7) if task["answer"] == "3" else 1

def forgets(response, task):
    return None if task["answer"] == "3" else 1

def speaks(response, task):
    return "1" if task["answer"] == "3" else 1

def overflows(response, task):
    return float("nan") if task["answer"] == "3" else 1
"""


def export_text_model(folder):
    """Random weights, and one token for each printable character."""
    tokenizers = Tokenizers(BpeTokenizer([(0, code) for code in range(32, 127)]))
    settings, vocabulary = ModelSettings(**TINY["model"]), tokenizers.text.vocab_size
    export_ernie(StoredModel(folder, settings, vocabulary, tokenizers, 64, RandomWeights(settings.init_std)), folder)
    return folder


class RLJob:
    """Its model has learned nothing, so its reward is the parity of a response's characters."""

    def __init__(self, folder, model):
        self.file, self.tasks = folder / "job.yaml", folder / "tasks.jsonl"
        self.write({"prompt": f"{n}+1=?", "solution": f"one more: {n}+1={n + 1}", "answer": n + 1} for n in range(6))
        (folder / "mine.py").write_text(FUNCTIONS)
        sections = {
            "run": {"dir": "run", "device": "cpu"},
            "data": {"train": "tasks.jsonl"},
            "model": {"init_from": str(model)},
            "rl": {"group": 4, "max_tokens": 7, "reward": "mine.py:parity", "workers": 1, "valid_samples": 2},
            "train": {"steps": 4, "seq_len": 40, "global_batch": 3, "micro_batch": 2, "precision": "fp32"},
            "optimizer": {"eps": 1e-5},
            "schedule": {"warmup_steps": 1},
            "logging": {"tensorboard": False},
        }
        self.file.write_text(yaml.safe_dump(sections))

    def write(self, tasks):
        self.tasks.write_text("".join(json.dumps(task) + "\n" for task in tasks))

    def config(self, *overrides):
        return read_config(RLConfig, self.file, overrides)

    def train(self, *overrides):
        run.train(config := self.config(*overrides))
        return config.run.dir

    def open(self, *overrides):
        return opened(self.config(*overrides), World())


@contextmanager
def opened(config, world):
    """A run before its first step."""
    with ExitStack() as resources:
        tasks = Tasks(config.data)
        launch = open_launch(config, tasks, world, Display(silent=True), resources)
        yield run.TaskCourse(config.rl, tasks, resources, State(launch))


def train_on_rank(_, config):
    run.train(config)


def forced_experts(world, config):
    """One step on rollouts whose experts no router would have chosen, and what each layer's experts were given."""
    with opened(config, world or World()) as run:
        model, shares = run.trainer.model, run.coach.next_step()[0] if run.coach else []
        rollouts = [response.rollout for share in shares for response in share if response.advantage]
        for rollout in rollouts:
            rollout.experts = (rollout.experts + 3) % model.settings.experts
        result = SimpleNamespace(sampled={}, used={})
        for name, router in model.routers().items():
            result.sampled[name] = [row for each in rollouts for row in each.experts[:, router.number].tolist()]
            result.used[name] = []
            _note_choices(model.get_submodule(name.removesuffix(".router")), result.used[name])
        biases = [router.bias.clone() for router in model.routers().values()]
        run.learner.step(shares, 1)
        grads = [box.values for box in run.trainer.optimizer.boxes("grad") if ".router." in box.name]
        result.routers_learned = all(each.any() for each in grads)
        result.biases_stayed = all(map(torch.equal, biases, (router.bias for router in model.routers().values())))
    return result


def _note_choices(layer, rows):
    route = layer._route

    def noting(*inputs):
        expert_ids, weights = route(*inputs)
        rows.extend(row for row in expert_ids.tolist() if row[0] >= 0)
        return expert_ids, weights

    layer._route = noting
