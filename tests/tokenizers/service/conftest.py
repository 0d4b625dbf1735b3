import shutil
import subprocess

import pytest

from tests.support.service import TOKEN, Replica


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("ERNIE_SERVICE_TOKEN", raising=False)


@pytest.fixture
def start():
    replicas = []

    def start(*arguments, **settings):
        replicas.append(Replica(*arguments, **settings))
        return replicas[-1]

    yield start
    for replica in replicas:
        replica.stop()


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text(TOKEN + "\n")
    return str(tmp_path / "token")


@pytest.fixture
def certify(tmp_path):
    """Makes a self-signed certificate, and gives the settings of a replica that shows it."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")

    def certify(name="replica", hosts="IP:127.0.0.1"):
        cert, key = str(tmp_path / f"{name}.pem"), str(tmp_path / f"{name}.key")
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -addext"
        arguments = [*command.split(), f"subjectAltName={hosts}", "-out", cert, "-keyout", key]
        subprocess.run(arguments, check=True, capture_output=True)
        return {"cert_file": cert, "key_file": key}

    return certify
