import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from megatron_ernie.cli.serve import ServeConfig
from megatron_ernie.config import read_config
from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.tokenizers.audio.settings import AudioArchitecture
from megatron_ernie.tokenizers.bundle import Tokenizers
from megatron_ernie.tokenizers.service.connection import connect
from megatron_ernie.tokenizers.vision.settings import VisionArchitecture
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer
from megatron_ernie.training.folder import RunFolder


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.delenv("ERNIE_SERVICE_TOKEN", raising=False)
    processes = []

    def serve(*arguments):
        command = [sys.executable, "-m", "megatron_ernie", "tokenizer", "serve", *map(str, arguments)]
        threads = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads() % 2 + 1)}  # Not as many as here.
        processes.append(
            subprocess.Popen(command, env=threads, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        return processes[-1]

    yield serve
    for process in processes:
        process.kill()
        process.wait()


def test_services_give_the_bits_of_the_local_tokenizers_and_stop_on_sigterm(job, serve, tmp_path):
    torch.manual_seed(0)
    sizes = VisionArchitecture(stride=4, scales=(1, 2, 4), frames=5, widths=(16, 32), vit_width=32, vit_layers=1)
    vision, audio = VisionTokenizer(sizes).eval(), AudioCodec(AudioArchitecture(width=32, layers=1)).eval()
    vision.save(tmp_path / "run/tokenizers/vision")
    audio.save(tmp_path / "codec")
    (tmp_path / "small.yaml").write_text("tokenizers: {audio: codec}\nserve: {port: 0, device: cpu}\n")
    processes = {"vision": serve(job.file, "serve.port=0"), "audio": serve("small.yaml")}
    addresses = {kind: process.stdout.readline().split()[-1] for kind, process in processes.items()}
    services = job.config(*(f"services.{kind}=[{address}]" for kind, address in addresses.items())).services
    draws, local = np.random.default_rng(0), Tokenizers(None, vision, audio)
    items = {
        "vision": [draws.integers(256, size=(*size, 3), dtype=np.uint8) for size in [(1, 16, 16), (5, 8, 32)] * 4],
        "audio": [draws.uniform(-1, 1, length).astype(np.float32) for length in (0, 1, 1280, 9000, 16_000, 50_000)],
    }
    with connect(services, local) as encoders, ThreadPoolExecutor(4) as callers:
        for kind, tokenizer in local.media().items():
            assert encoders[kind] is not tokenizer
            served = callers.map(encoders[kind].encode, ([item] for item in items[kind]))
            for [result], expected in zip(served, tokenizer.encode(items[kind]), strict=True):
                np.testing.assert_array_equal(result, expected, strict=True)
        for process in processes.values():
            process.terminate()
            assert (process.communicate(timeout=60), process.returncode) == (("", ""), 0)


@pytest.mark.parametrize(
    ("folders", "overrides", "complaint"),
    [
        ((), (), "no trained vision or audio tokenizer in run"),
        (("vision",), ("serve.modality=audio",), "run `ernie tokenizer train audio` first"),
        (("vision", "audio"), (), "Choose it with serve.modality"),
        ((), ("serv.port=0",), "Did you mean serve?"),
        ((), ("serve.token=abc",), "serve.token is not a setting"),
        ((), ("serve.host=node1",), "is not an IP address"),
        ((), ("serve.cert_file=a.pem",), "needs both serve.cert_file and serve.key_file"),
    ],
)
def test_a_mistake_is_named(job, tmp_path, folders, overrides, complaint):
    for folder in folders:
        (tmp_path / "run/tokenizers" / folder).mkdir(parents=True)
    with pytest.raises(UserError, match=complaint):
        read_config(ServeConfig, job.file, overrides).find_tokenizer()


def test_a_run_may_resume_with_other_services(job):
    folder = RunFolder(job.config().run.dir)
    with folder.claim(job.config("services.audio=127.0.0.1:1")):
        folder.metrics.write_text("{}\n")
    with folder.claim(job.config("services.vision=127.0.0.1:2, 127.0.0.1:3", "serve.port=4")):
        assert folder.started
