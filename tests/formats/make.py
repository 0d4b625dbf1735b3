"""Makes the samples anew, from synthetic data: python -m tests.formats.make

Run it only together with a change of a format, as docs/formats.md says.
"""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from megatron_ernie.checkpoint.export import export_ernie
from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.data.reading import synthetic
from megatron_ernie.rl import run as rl
from megatron_ernie.tokenizers.huggingface import HuggingFaceTokenizer
from megatron_ernie.training import parts
from megatron_ernie.training.run import train
from tests.data.curation.support import OFF, prepare
from tests.formats.uses import EXPECTED, SAMPLES, USES, config, refiner_config, rl_config

COMMON = {"schedule": {"warmup_steps": 1}, "logging": {"tensorboard": False}, "optimizer": {"lr": 0.01, "eps": 1e-5}}
BRIEFLY = {"steps": 1, "global_batch": 1, "teacher": None, "gan_weight": 0}
JOB = COMMON | {
    "run": {"dir": "run", "device": "cpu"},
    "data": {"train": "text.jsonl", "media_variants": 1, "dropout_variants": 1},
    "tokenizers": {
        "text": {"vocab_size": 270},
        "vision": BRIEFLY | {
            "stride": 2, "scales": [1, 2], "bits": [4], "frames": 1, "widths": [4], "blocks": 1, "vit_width": 32,
            "vit_layers": 1,
        },
        "audio": BRIEFLY | {
            "levels": 1, "codebook_size": 4, "code_width": 2, "width": 4, "layers": 1, "crop_frames": 4,
        },
    },
    "model": {
        "layers": 1, "hidden": 4, "heads": 1, "kv_heads": 1, "head_dim": 16, "experts": 2, "experts_per_token": 2,
        "expert_width": 4, "shared_experts": 0, "dense_layers": 0, "mtp_depth": 0, "init_std": 0.5,
    },
    "train": {"steps": 3, "seq_len": 32, "global_batch": 2, "precision": "fp32"},
    "refiner": {"steps": 2, "warmup_steps": 0, "global_batch": 1, "checkpoint_every": 1, "widths": [4], "blocks": 1},
}  # fmt: skip
RL_JOB = COMMON | {
    "run": {"dir": "rl", "device": "cpu"},
    "data": {"train": "tasks.jsonl"},
    "model": {"init_from": "run"},
    "rl": {"group": 2, "max_tokens": 2, "workers": 1, "valid_samples": 1},
    "train": {"steps": 2, "seq_len": 32, "global_batch": 2, "precision": "fp32"},
}


def write_inputs():
    Path("job.yaml").write_text(yaml.safe_dump(JOB))
    Path("rl.yaml").write_text(yaml.safe_dump(RL_JOB))
    texts = [{"text": f"{n} and 1 are {n + 1}."} for n in range(20)]
    tasks = [{"prompt": f"{n} and 1 are", "answer": n + 1} for n in range(6)]
    for name, lines in (("text.jsonl", texts), ("tasks.jsonl", tasks)):
        Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    synthetic.write_shard(Path("images.tar"), synthetic.images(2))
    synthetic.write_shard(Path("sounds.tar"), synthetic.sounds(2))


def make_samples():
    train(config("train.stop_at=1"))
    rl.train(rl_config("train.stop_at=1"))

    train(config("run.dir=media", "data.train=[text.jsonl, images.tar, sounds.tar]", "train.seq_len=48"))
    export_ernie(open_model("media"), Path("export"))
    tokenizers = {kind: f"export/tokenizers/{kind}" for kind in ("text", "vision", "audio")}
    data = {"media_variants": 1, "dropout_variants": 1}
    prepare(["text.jsonl", "images.tar", "sounds.tar"], "prepared", data, tokenizers, **OFF)
    shutil.rmtree("media")
    Path("sounds.tar").unlink()

    parts.train_refiner(refiner_config())
    Path("refining/refiner").rename("refiner")
    max(Path("refining").rglob("step-*")).unlink()

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<s>", "one", "two", "?"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    HuggingFaceTokenizer(words.to_str(), 0, 0).save("huggingface-tokenizer")


def keep(folder):
    """Copy it to SAMPLES, with a link for each large file that repeats another."""
    shutil.rmtree(SAMPLES, ignore_errors=True)
    shutil.copytree(folder, SAMPLES, ignore=shutil.ignore_patterns("*.lock"))
    originals = {}
    for file in sorted(filter(Path.is_file, SAMPLES.rglob("*"))):
        content = file.read_bytes()
        assert os.fsencode(folder.parent) not in content, f"{file} holds a path of this machine"
        if len(content) > 4096 and (original := originals.setdefault(content, file)) != file:
            file.unlink()
            file.symlink_to(os.path.relpath(original, file.parent))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        (folder := Path(scratch, "samples")).mkdir()
        with contextlib.chdir(folder):
            write_inputs()
            make_samples()
            keep(folder)
            EXPECTED.write_text(json.dumps({use.__name__: use() for use in USES}, indent=2) + "\n")


if __name__ == "__main__":
    main()
