"""The adapter, against the harness's own transformers backend on the same weights."""

import json
from itertools import product

import pytest
import yaml

from megatron_ernie.errors import UserError

lm_eval = pytest.importorskip("lm_eval")

PROSE = "The sum of two and two is four.\nThat is easy. "
DOCUMENTS = [
    *({"text": f"{a}+{b}=?", "choices": [f"{a}+{b}={n}" for n in (a + b, 1, 9)]} for a, b in product((1, 4), range(3))),
    {"text": "The sum of two and two is ", "choices": ["four", "二", "two and two"]},
    {"text": PROSE * 4 + "That is", "choices": [" easy", " four", "."]},
]
SCORED = {"doc_to_text": "text", "doc_to_target": 0, "doc_to_choice": "choices", "target_delimiter": ""}
WRITTEN = {"doc_to_text": "text", "doc_to_target": "{{choices[0]}}", "target_delimiter": ""}
TASKS = {
    "choice": SCORED
    | {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}, {"metric": "acc_mutual_info"}]},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "generation": WRITTEN | {"output_type": "generate_until", "generation_kwargs": {"until": ["."], "max_gen_toks": 8}},
}


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    """Writes the tasks, and keeps `datasets` from the network and from the user's cache."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # It takes seconds to list the packages.
    (tmp_path / "test.jsonl").write_text("".join(json.dumps(document) + "\n" for document in DOCUMENTS))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "test.jsonl")}}}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "test_split": "test"} | source | task))


@pytest.fixture(scope="module")
def model(trained):
    from megatron_ernie.analysis.harness import HarnessModel

    return HarnessModel(trained / "run")


@pytest.fixture
def through_transformers(trained, tmp_path):
    from lm_eval.models.huggingface import HFLM

    return lambda task: run(HFLM(str(trained / "hf"), device="cpu", dtype="float32"), task, tmp_path)


def run(model, task, folder):
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, bootstrap_iters=0)


def flat(values):
    return [leaf for value in values for leaf in flat(value)] if isinstance(values, list | tuple) else [values]


def close_to(value):
    return pytest.approx(value, rel=1e-4, abs=1e-4) if isinstance(value, float) else value


def requests(*arguments):
    return [lm_eval.api.instance.Instance("generate_until", {}, each, 0) for each in arguments]


@pytest.mark.parametrize("task", TASKS)
def test_a_local_task_scores_as_through_transformers(model, through_transformers, task, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ernie.analysis.continuations.BATCH_POSITIONS", 50)
    ours, theirs = run(model, task, tmp_path), through_transformers(task)
    responses, expected = (flat([sample["resps"] for sample in each["samples"][task]]) for each in (ours, theirs))
    assert len(set(expected)) > 4
    assert responses == list(map(close_to, expected))
    assert ours["results"][task] == {name: close_to(value) for name, value in theirs["results"][task].items()}


def test_the_command_scores_a_task(trained, ernie, through_transformers, tmp_path):
    task, out = tmp_path / "perplexity.yaml", tmp_path / "out"
    status, table, _ = ernie("lm-eval", trained / "run", "--tasks", task, "--output_path", out)
    assert status == 0 and "bits_per_byte" in table
    (file,) = out.rglob("results*.json")
    ours, theirs = json.loads(file.read_text()), through_transformers("perplexity")
    bits, expected = (each["results"]["perplexity"]["bits_per_byte,none"] for each in (ours, theirs))
    assert bits == pytest.approx(expected, rel=1e-5)


def test_a_continuation_that_merges_into_its_context_is_still_scored(model):
    assert len(model.tok_encode("is two")) <= len(model.tok_encode("is tw"))
    ids = model.tok_encode("is tw") + model.tok_encode("o", add_special_tokens=False)
    expected = model.model.logits([ids[:-1]])[0, -1].log_softmax(0)[ids[-1]].item()
    assert model.loglikelihood(requests(("is tw", "o")))[0][0] == pytest.approx(expected, rel=1e-5)


def test_a_repeated_request_gives_another_sample(model):
    request = ("", {"do_sample": True, "temperature": 2.0, "max_gen_toks": 8})
    assert len(set(model.generate_until(requests(*[request] * 8)))) > 4


def test_a_context_that_is_cut_is_reported(model, caplog):
    model.loglikelihood(requests((PROSE * 4, "That"), ("1+", "1")))
    assert "1 of 2 contexts are too long" in caplog.text


@pytest.mark.parametrize(
    "method, arguments, named",
    [
        ("generate_until", ("a", {"max_gen_toks": 4, "num_beams": 4}), "num_beams"),
        ("generate_until", ("a", {}), "max_gen_toks=256"),
        ("loglikelihood", ("a", "1" * 33), "33 tokens"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(model, method, arguments, named):
    with pytest.raises(UserError, match=named):
        getattr(model, method)(requests(arguments))
