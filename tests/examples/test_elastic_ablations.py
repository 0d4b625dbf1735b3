import json
from pathlib import Path

import pytest

from benchmarks.ranks import run_ranks
from examples.elastic_ablations import ablate
from megatron_ernie.config import read_config
from megatron_ernie.errors import UserError
from megatron_ernie.training.settings import Config
from tests.support.training import read_metrics

EXAMPLE = Path(__file__).parents[2] / "examples" / "elastic.yaml"
SHORT = ["train.steps=3", "train.micro_batch=6", "model.mtp_depth=0"]


def read_rows(file):
    return json.loads(Path(file).read_text())["rows"]


def cut_of(row):
    return row["layers"], row["experts"], row["experts_per_token"]


def test_each_dimension_is_trained_alone_and_compared_with_one_plain_run(job, capsys):
    ablate(job.file, SHORT, [5])
    table, rows = capsys.readouterr().out, read_rows("run/ablations.json")
    assert [(row["training"], *cut_of(row)) for row in rows] == [
        *[("depth", 4, 8, 3), ("depth", 3, 8, 3), ("width", 4, 8, 3), ("width", 4, 4, 3)],
        *[("sparsity", 4, 8, 3), ("sparsity", 4, 8, 2), ("sparsity", 4, 8, 1)],
    ]
    plain, width = (read_config(Config, Path(f"run/{name}-seed5/config.yaml")) for name in ("plain", "width"))
    differing = {key for key, value in plain.flat().items() if width.flat()[key] != value}
    assert differing == {"run.dir", "elastic.enabled", "elastic.depth_chance", "elastic.sparsity_chance"}
    assert (plain.elastic.enabled, width.elastic.width_chance, width.run.seed) == (False, 0.2, 5)
    losses = [read_metrics(config.run.dir)[-1]["valid/loss/text"] for config in (plain, width)]
    assert [rows[2]["plain"]["text"], rows[2]["elastic"]["text"]] == pytest.approx(losses, rel=1e-5)
    assert f"| width | 4 layers, top-3 of 8 experts | text | {losses[0]:.3f} | {losses[1]:.3f} |" in table
    assert len(table.splitlines()) == 2 + len(rows)


def ablate_on_ranks(_, folder, file):
    places = f"run.dir={folder / 'ranks'}", f"data.train={folder / 'corpus.jsonl'}"
    ablate(file, [*SHORT, *places, "parallel.ep=2"], [0], joint=True)


def test_an_interrupted_job_resumes_and_two_ranks_give_the_table_of_one(job, tmp_path):
    with pytest.raises(UserError, match="is at step 2, and the config has 3"):
        ablate(job.file, [*SHORT, "train.stop_at=2"], [0], joint=True)
    before = read_metrics(Path("run/plain-seed0"))
    ablate(job.file, SHORT, [0], joint=True)
    assert read_metrics(Path("run/plain-seed0"))[:2] == before

    run_ranks(2, ablate_on_ranks, tmp_path, job.file)
    for one, two in zip(read_rows("run/ablations-joint.json"), read_rows("ranks/ablations-joint.json"), strict=True):
        assert two == one | {name: pytest.approx(one[name], rel=1e-4) for name in ("plain", "elastic")}


@pytest.fixture(scope="module")
def on_real_text(sample_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ablations")
    data = [f"data.{part}={sample_data / part}/*.jsonl" for part in ("train", "valid")]
    ablate(EXAMPLE, [*data, f"run.dir={folder}"], [0, 1], joint=True)
    return read_rows(folder / "ablations-joint.json")


@pytest.mark.large
@pytest.mark.parametrize(
    ("cut", "most"),
    [
        ((4, 16, 4), 1.04),
        *((cut, 0.97) for cut in [(3, 16, 4), (4, 8, 4), (4, 16, 1), (3, 8, 1)]),
    ],
)
def test_on_real_text_elastic_training_costs_little_and_a_cut_gains(on_real_text, cut, most):
    ratios = [row["elastic"]["text"] / row["plain"]["text"] for row in on_real_text if cut_of(row) == cut]
    assert len(ratios) == 2 and max(ratios) <= most
