import sys
from itertools import product

import pytest

from megatron_ernie.checkpoint.export import export_huggingface
from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.cli.main import main
from tests.data.support import write_jsonl
from tests.support.job import Job


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with `run`, which has partly learnt some sums and validates on `valid/`, and its export `hf`."""
    folder = tmp_path_factory.mktemp("trained")
    job = Job(folder)
    sums = [f"{a}+{b}=?{a}+{b}={a + b}" for a, b in product(range(4), repeat=2)]
    # Twice, so that each character becomes a token: the exported tokenizer cannot decode bare bytes.
    write_jsonl(job.corpus, [*sums, "The sum of two and two is four.\nThat is easy."] * 2)
    write_jsonl(folder / "valid" / "a.jsonl", [*sums[::3], "二加二 is four 🙂"])
    (folder / "valid" / "b.txt").write_text("The sum of one and one is two. " * 9)
    places = f"run.dir={folder / 'run'}", f"data.train={job.corpus}", f"data.valid={folder / 'valid'}"
    sizes = "model.layers=2", "train.seq_len=32", "train.steps=120", "optimizer.lr=1e-2"
    sizes += "tokenizers.text.vocab_size=400", "tokenizers.text.dropout=0"
    run = job.train(*places, *sizes, "data.valid_fraction=0", "train.valid_every=120", "train.valid_sequences=5")
    export_huggingface(open_model(run), folder / "hf")
    return folder


@pytest.fixture
def ernie(monkeypatch, capsys):
    """Runs the command line, and gives its status, stdout and stderr."""

    def ernie(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["ernie", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return ernie
