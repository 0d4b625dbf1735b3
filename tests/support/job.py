"""A whole run to test with."""

import json
import pydoc_data.topics

import yaml

from megatron_ernie.config import read_config
from megatron_ernie.data.reading import synthetic
from megatron_ernie.data.streaming.mixture import CLASSES
from megatron_ernie.training import run
from megatron_ernie.training.settings import Config
from tests.support.training import TINY

BRIEFLY = {"steps": 2, "global_batch": 2, "teacher": None, "gan_weight": 0}
VISION = {"stride": 4, "scales": [1, 2], "bits": [4, 6], "frames": 5, "widths": [8], "blocks": 1, "vit_width": 32}
MEDIA_TOKENIZERS = {
    "vision": BRIEFLY | VISION | {"vit_layers": 1, "video_steps": 1},
    "audio": BRIEFLY | {"levels": 2, "codebook_size": 8, "width": 16, "layers": 1, "crop_frames": 4},
}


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

    def add_media(self):
        """Make it a run on four modalities, whose tokenizers it trains first. The media are synthetic."""
        sections = yaml.safe_load(self.file.read_text())
        for name, samples in (
            ("images", synthetic.images(24)),
            ("clips", synthetic.clips(12)),
            ("sounds", synthetic.sounds(24)),
        ):
            synthetic.write_shard(self.file.with_name(f"{name}.tar"), samples)
        sections["data"] |= {"train": ["corpus.jsonl", "*.tar"], "valid_fraction": 0.2, "media_variants": 2}
        sections["tokenizers"] |= MEDIA_TOKENIZERS
        sections["train"] |= {"seq_len": 96, "global_batch": 4, "micro_batch": 4, "mixture": dict.fromkeys(CLASSES, 1)}
        self.file.write_text(yaml.safe_dump(sections))
        return self

    def config(self, *overrides):
        return read_config(Config, self.file, overrides)

    def train(self, *overrides):
        config = self.config(*overrides)
        run.train(config)
        return config.run.dir
