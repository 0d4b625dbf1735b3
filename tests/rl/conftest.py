import pytest

from tests.support.rl import RLJob, export_text_model


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return export_text_model(tmp_path_factory.mktemp("rl") / "model")


@pytest.fixture
def rl_job(tmp_path, monkeypatch, text_model):
    monkeypatch.chdir(tmp_path)
    return RLJob(tmp_path, text_model)
