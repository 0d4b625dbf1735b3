"""A whole run to test with."""

import json
import pydoc_data.topics

import yaml

from megatron_ernie.config import read_config
from megatron_ernie.training import run
from megatron_ernie.training.settings import Config
from tests.support.training import TINY


class Job:
    """A config file for a tiny run on a little real text, in the working folder."""

    def __init__(self, folder):
        self.file, self.corpus = folder / "job.yaml", folder / "corpus.jsonl"
        topics = sorted(pydoc_data.topics.topics.items())
        self.corpus.write_text("".join(json.dumps({"text": text[:300]}) + "\n" for _, text in topics))
        sections = {
            "run": {"dir": "run", "device": "cpu"},
            "data": {"train": "corpus.jsonl", "valid_fraction": 0.1},
            "tokenizers": {"text": {"vocab_size": 300, "dropout": 0.1}},
            "train": TINY["train"] | {"steps": 6, "valid_every": 2, "valid_sequences": 8},
            # At 1e-8, Adam turns the rounding of a near-zero gradient into a full step: on one rank, a change of
            # micro-batch alone then moves some tensors by 2e-5.
            "optimizer": {"eps": 1e-5},
            "logging": {"tensorboard": False},
        }
        self.file.write_text(yaml.safe_dump(TINY | sections))

    def config(self, *overrides):
        return read_config(Config, self.file, overrides)

    def train(self, *overrides):
        config = self.config(*overrides)
        run.train(config)
        return config.run.dir
