"""A model is asked as it was trained."""

import json
import sys

import pytest
import torch

import megatron_ernie
from megatron_ernie.cli.main import main
from megatron_ernie.errors import UserError
from tests.data.support import corpus
from tests.support.job import Job


def user(content):
    return {"role": "user", "content": content}


def test_a_tuned_model_answers_in_its_format_and_stops(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    job, replies = Job(tmp_path), {"ping": "pong", "tic": "tac toe"}
    lines = [{"messages": [user(asked), {"role": "assistant", "content": said}]} for asked, said in replies.items()]
    job.corpus.write_text("".join(json.dumps(line) + "\n" for line in [*lines, {"prompt": "1+1=?", "answer": 2}]))
    steps = "train.steps=40", "train.seq_len=64", "train.micro_batch=6", "train.valid_every=40", "optimizer.lr=1e-2"
    model = megatron_ernie.load(job.train(*steps, "data.valid_fraction=0"), device="cpu")
    results = [model.generate(messages=[user(asked)], temperature=0) for asked in replies]
    results.append(model.generate("1+1=?", temperature=0))
    assert [(each.text, each.finish_reason) for each in results] == [(said, "end") for said in (*replies.values(), "2")]

    capsys.readouterr()
    flags = ["--device", "cpu", "--chat", "--prompt", "tic", "--temperature", "0"]
    monkeypatch.setattr(sys, "argv", ["ernie", "generate", "run", *flags])
    with pytest.raises(SystemExit):
        main()
    assert capsys.readouterr().out == "tac toe\n"


def test_messages_with_media_are_read_as_training_lays_them_out(media_model, files, tmp_path):
    for name in "wide.png", "low.wav":
        (tmp_path / name).write_bytes((files / name).read_bytes())

    def asked(folder):
        return [user(["a", {"image": folder + "wide.png"}, "b", {"audio": folder + "low.wav"}])]

    result = media_model.generate(messages=asked(f"{tmp_path}/"), max_tokens=1)
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [*asked(""), {"role": "assistant", "content": "c"}]}))
    indexed = corpus(tmp_path / "a.jsonl", valid=tmp_path / "a.jsonl", cache_dir=tmp_path / "cache").index(
        media_model.tokenizers
    )
    batch = indexed.valid_stream(media_model.max_length, 0).batch([0])
    first = int(batch.weights[0, :, 0].argmax())
    batch.targets[0, first, 0] = result.token_ids[0]
    expected = media_model.score(batch).log_probs[0, first]
    torch.testing.assert_close(torch.tensor(result.log_probs[0]), expected, rtol=0, atol=1e-4)
    assert media_model.generate(messages=[user(["a", {"image": tmp_path / "wide.png"}])], to="image").pixels.any()


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"messages": [user("a")], "prompt": "b"}, "take the place of the prompt"),
        ({"messages": "a"}, "no list of messages"),
        ({"messages": [user(object())]}, "may hold only"),
        ({"messages": [user("a"), {"role": "assistant", "content": "b"}]}, "end with a turn of the assistant"),
        ({"messages": [user("a" * 5000)]}, "tokens, and the model's max_length"),
    ],
)
def test_a_mistake_in_the_messages_is_named(media_model, options, cause):
    with pytest.raises(UserError, match=cause):
        media_model.generate(**options)
