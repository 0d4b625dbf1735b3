"""`ernie eval`, against the trainer's validation and against transformers on the same weights."""

import json
import math
from contextlib import redirect_stdout
from io import StringIO
from itertools import product

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

from benchmarks.ranks import run_ranks
from megatron_ernie.cli.evaluate import evaluate
from megatron_ernie.training import progress
from tests.data.support import write_jsonl
from tests.support.peers import megatron_indexed_dataset
from tests.support.training import read_metrics

SUMS = [{"prompt": f"{a}+{b}=?", "answer": str(a + b)} for a, b in product(range(0, 5, 2), range(5))]


@pytest.fixture
def measure(trained, ernie):
    def measure(*arguments):
        status, out, _ = ernie("eval", trained / "run", "--json", *arguments)
        assert status == 0
        return json.loads(out)

    return measure


@pytest.fixture(scope="module")
def peer(trained):
    transformers = pytest.importorskip("transformers")
    kinds = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    return [kind.from_pretrained(trained / "hf") for kind in kinds]


def write_tasks(path, tasks):
    path.write_text("".join(json.dumps(task) + "\n" for task in tasks))
    return path


@pytest.mark.parametrize("names", [["valid"], ["valid/b.txt", "valid/*.jsonl", "valid/b.txt"]])
def test_the_loss_on_a_runs_validation_data_is_the_trainers(trained, measure, names, monkeypatch):
    monkeypatch.setattr("megatron_ernie.analysis.evaluation.BATCH_POSITIONS", 64)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)  # Progress must stay out of the JSON.
    results = measure(*(f"--data={trained / name}" for name in names), "--limit=5")
    expected = read_metrics(trained / "run")[-1]["valid/loss/text"]
    assert results["loss"] == results["loss/text"] == pytest.approx(expected, rel=1e-6)
    assert results["tokens"] == 5 * 32


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.idx"])
def test_bits_per_byte_are_transformers_bits_over_the_utf8_bytes(measure, peer, tmp_path, name):
    model, tokenizer = peer
    texts, path = ["2+1=?2+1=3", "二 é🙂"], tmp_path / name
    documents = [[*tokenizer(text).input_ids, tokenizer.eos_token_id] for text in texts]
    if name == "a.jsonl":
        write_jsonl(path, texts, "body")
    elif name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.table({"body": texts}), path)
    else:
        builders = megatron_indexed_dataset()
        builder = builders.IndexedDatasetBuilder(str(path.with_suffix(".bin")), np.uint16)
        for ids in documents:
            builder.add_document(torch.tensor(ids[1:]), [len(ids) - 1])
        builder.finalize(str(path))
    nats = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in (torch.tensor([x]) for x in documents))
    tokens = sum(len(ids) - 1 for ids in documents)
    expected = {"loss": nats / tokens, "loss/text": nats / tokens, "bits_per_byte": nats / math.log(2) / 20}
    assert measure("--data", path, "--text-key=body") == pytest.approx(expected | {"tokens": tokens}, rel=1e-5)


def test_a_shorter_sequence_scores_the_same_tokens_with_less_context(trained, measure):
    short, whole = (measure("--data", trained / "corpus.jsonl", *option) for option in (["--seq-len=3"], []))
    assert short["tokens"] == whole["tokens"]
    assert short["loss"] > whole["loss"]


def test_accuracy_is_that_of_transformers_greedy_text(measure, peer, tmp_path):
    model, tokenizer = peer
    solved = []
    for task in SUMS:
        ids = model.generate(**tokenizer(task["prompt"], return_tensors="pt"), max_new_tokens=8, do_sample=False)
        solved.append(tokenizer.decode(ids[0], skip_special_tokens=True).endswith(f"={task['answer']}"))
    assert 0 < sum(solved) < len(SUMS)
    whole = write_tasks(tmp_path / "whole.jsonl", SUMS)
    assert measure("--data", whole, "--max-tokens=8") == {"accuracy": np.mean(solved), "tasks": 15, "unfinished": 0}
    rest = write_tasks(tmp_path / "rest.jsonl", SUMS[8:])
    assert measure("--data", whole, "--data", rest, "--limit=2")["accuracy"] == np.mean(solved[:2] + solved[8:10])


def test_a_response_ends_at_a_stop_or_is_counted_as_unfinished(measure, tmp_path):
    tasks = write_tasks(tmp_path / "a.jsonl", [{"prompt": "The sum of two and two is", "answer": "four"}])
    assert measure("--data", tasks, "--stop=.") == {"accuracy": 1, "tasks": 1, "unfinished": 0}
    assert measure("--data", tasks, "--max-tokens=1")["unfinished"] == 1


def test_without_json_texts_and_tasks_give_one_table(trained, ernie, tmp_path):
    tasks = write_tasks(tmp_path / "a.jsonl", SUMS)
    _, out, _ = ernie("eval", trained / "run", "--data", tasks, "--data", trained / "valid")
    table = dict(line.split() for line in out.splitlines())
    assert list(table) == ["loss", "loss/text", "bits_per_byte", "tokens", "accuracy", "tasks", "unfinished"]
    assert table["tasks"] == "15"


def printed_by_rank(_, run, data, tp, ep):
    with redirect_stdout(StringIO()) as out:
        evaluate(run, data, as_json=True, tp=tp, ep=ep)
    return out.getvalue()


def test_several_ranks_print_one_ranks_result_once(trained, measure, tmp_path):
    data = [str(trained / "valid"), str(write_tasks(tmp_path / "a.jsonl", SUMS))]
    first, *others = run_ranks(4, printed_by_rank, trained / "run", data, 2, 4)
    assert json.loads(first) == pytest.approx(measure(*(f"--data={path}" for path in data)), rel=1e-5)
    assert others == [""] * 3


TEXT, TASK = '{"text": "a"}\n', '{"prompt": "a", "answer": "b"}\n'


@pytest.mark.parametrize(
    "content, option, named",
    [
        (None, "--json", "a.jsonl does not exist"),
        ("", "--json", "a.jsonl is empty"),
        ("\n\n", "--json", "a.jsonl is empty"),
        (TEXT + "{", "--json", "a.jsonl, line 2 is not valid JSON"),
        (TASK + TEXT, "--json", "a.jsonl, line 2 has no key 'prompt'"),
        ('{"body": "a"}', "--json", "--text-key"),
        (TASK + TASK.replace('"a"', f'"{"1" * 40}"'), "--json", "a.jsonl, line 2: the prompt takes 41 tokens"),
        (TEXT, "--seq-len=33", "--seq-len 33 is more than the 32"),
        (TEXT, "--precision=int4", "int4"),
        (TEXT, "--tp=2", "torchrun"),
        (TASK, "--stop=", "stop string is empty"),
    ],
)
def test_a_mistake_gives_one_message(trained, ernie, tmp_path, content, option, named):
    if content is not None:
        (tmp_path / "a.jsonl").write_text(content)
    status, out, error = ernie("eval", trained / "run", "--data", tmp_path / "a.jsonl", option)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert named in error
