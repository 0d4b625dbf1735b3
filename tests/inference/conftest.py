import pytest

import megatron_ernie
from tests.support.job import Job
from tests.support.media_model import export_media_model, write_media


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


@pytest.fixture(scope="package")
def media_folder(tmp_path_factory):
    return export_media_model(tmp_path_factory.mktemp("media") / "model")


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("files"))


@pytest.fixture
def load_media(media_folder):
    return lambda **options: megatron_ernie.load(media_folder, **{"device": "cpu"} | options)


@pytest.fixture
def media_model(load_media):
    return load_media()
