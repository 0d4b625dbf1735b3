import pytest

import megatron_ernie
from tests.support.job import Job


@pytest.fixture(scope="package")
def run_folder(tmp_path_factory):
    """Trained just enough for some drafts to be right. Its max_length is 64, and TP splits its 301 ids unevenly."""
    folder = tmp_path_factory.mktemp("model")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        Job(folder).train(
            *("train.steps=30", "train.seq_len=64", "train.micro_batch=6", "train.valid_every=30"),
            *("optimizer.lr=3e-3", "tokenizers.text.vocab_size=301"),
        )
    return folder / "run"


@pytest.fixture
def load(run_folder):
    return lambda **options: megatron_ernie.load(run_folder, **{"device": "cpu"} | options)


@pytest.fixture
def model(load):
    return load()
