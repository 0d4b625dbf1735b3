"""What is done with each sample, in a copy of their folder. The results are recorded in expected.json."""

import json
from pathlib import Path

import numpy as np

import megatron_ernie
from megatron_ernie.config import read_config
from megatron_ernie.model.refiner import Refiner
from megatron_ernie.rl import run as rl
from megatron_ernie.rl.settings import RLConfig
from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.tokenizers.text import load_text_tokenizer
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer
from megatron_ernie.training import parts
from megatron_ernie.training.run import train
from megatron_ernie.training.settings import Config
from tests.support.training import read_metrics

SAMPLES = Path(__file__).with_name("samples")
EXPECTED = SAMPLES.with_name("expected.json")
PICTURE = (np.arange(8 * 8 * 3) * 37 % 256).astype(np.uint8).reshape(1, 8, 8, 3)
SOUND = np.sin(np.arange(8000, dtype=np.float32) ** 1.2 / 40) / 2


def config(*overrides):
    return read_config(Config, Path("job.yaml"), overrides)


def refiner_config():
    return config("run.dir=refining", "data.train=images.tar", "tokenizers.vision=export/tokenizers/vision")


def rl_config(*overrides):
    return read_config(RLConfig, Path("rl.yaml"), overrides)


def logits(model):
    return megatron_ernie.load(model, device="cpu", precision="fp32").logits([[256, 260, 7]])[0, -1, :4].tolist()


def losses(run):
    return [line["loss"] for line in read_metrics(Path(run))]


def run():
    """Step 2 depends on the weights and the place in the data, and step 3 on the moments too."""
    train(config())
    return losses("run")


def checkpoint():
    return logits("run/checkpoints/step-0000001")


def rl_checkpoint():
    before = logits("rl")
    rl.train(rl_config())
    return [*before, json.loads(Path("rl/checkpoints/step-0000002/queries.json").read_text())["started"]]


def export():
    return logits("export")


def text_tokenizer():
    return load_text_tokenizer("export/tokenizers/text").encode_prompt("12 and 1 are 13 北")


def huggingface_tokenizer():
    return load_text_tokenizer("huggingface-tokenizer").encode(["two one three"])[0].tolist()


def vision_tokenizer():
    features = VisionTokenizer.load(Path("export/tokenizers/vision")).encode([PICTURE])[0]
    return features.flatten()[:4].tolist()


def audio_codec():
    codec = AudioCodec.load(Path("export/tokenizers/audio"))
    return [*codec.encode([SOUND])[0].flatten().tolist(), float(codec.decode(np.ones((4, 1), np.int64)).std())]


def refiner():
    return [Refiner.load(Path("refiner")).refine(PICTURE, seed=1).std()]


def fitting_checkpoint():
    parts.train_refiner(refiner_config())
    return losses("refining/fitting/refiner/training")


def prepared_data():
    data = "data.train=prepared", "train.seq_len=48", "train.global_batch=8", "train.steps=1"
    train(config("run.dir=tuned", "model={init_from: export}", *data))
    return losses("tuned")


USES = (
    *(checkpoint, run, rl_checkpoint, export, text_tokenizer, huggingface_tokenizer, vision_tokenizer, audio_codec),
    *(refiner, fitting_checkpoint, prepared_data),
)
