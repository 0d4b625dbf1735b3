import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.bundle import Tokenizers
from megatron_ernie.tokenizers.settings import TextTokenizerSettings
from megatron_ernie.tokenizers.text import train_text_tokenizer
from tests.data.support import corpus, first_epoch, index, steps_of, unique_texts, validation, write_jsonl


def test_files_are_checked_and_sampled_without_torch(tmp_path):
    script = (
        "import sys; from megatron_ernie.data.corpus import Corpus, DataSettings\n"
        "print(*Corpus(DataSettings(train=sys.argv[1])).sample_texts(9, 0), 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, write_jsonl(tmp_path / "a.jsonl", ["hello"])]
    assert subprocess.check_output(command, text=True) == "hello False\n"


def test_a_wrong_format_is_refused_at_once_and_a_late_flaw_before_any_tokenizing(tmp_path):
    good = write_jsonl(tmp_path / "good.jsonl", ["fine"])
    bad = write_jsonl(tmp_path / "bad.jsonl", ["fine"], key="body")
    with pytest.raises(UserError, match=r"bad\.jsonl, line 1"):
        corpus(good, valid=bad)
    bad.write_text(good.read_text() + "{")
    with pytest.raises(UserError, match=r"bad\.jsonl, line 2"):
        next(corpus(good, valid=bad).sample_texts(10, 0))


def test_without_weights_every_file_counts_once_and_validation_is_optional(tmp_path):
    texts = unique_texts(30)
    paths = [write_jsonl(tmp_path / "a.jsonl", texts[:25]), write_jsonl(tmp_path / "b.jsonl", texts[25:]), tmp_path]
    assert first_epoch(index(paths)) == steps_of(texts)
    assert index(paths).valid_stream(16, 0) is None


@pytest.mark.parametrize(("fraction", "least", "most"), [(0.2, 160, 240), (1e-9, 1, 1)])
def test_held_out_documents_reach_neither_training_nor_the_tokenizer(tmp_path, fraction, least, most):
    texts = unique_texts(1000)
    path = write_jsonl(tmp_path / "a.jsonl", texts * 2)
    kept = list(corpus(path, valid_fraction=fraction).sample_texts(10**6, 0))
    held_out = set(texts) - set(kept)
    indexed = index(path, valid_fraction=fraction)
    assert least <= len(held_out) <= most
    assert first_epoch(indexed) == steps_of(kept)
    assert validation(indexed) == steps_of([*held_out] * 2)


def test_a_fraction_that_leaves_nothing_to_train_on_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"data\.valid_fraction=0\.1.*leaves none"):
        index(write_jsonl(tmp_path / "a.jsonl", ["only one"]), valid_fraction=0.1)


def test_the_sample_is_bounded_repeatable_and_fair_by_characters(tmp_path):
    short = write_jsonl(tmp_path / "a.jsonl", ["a" * 1000] * 4000 + ["b" * 1000] * 4000)
    (tmp_path / "long.txt").write_text("c" * 4_000_000)
    sample = list(corpus(tmp_path).sample_texts(3_000_000, seed=1))
    assert sum(map(len, sample)) == 3_000_000
    assert all(0.25 < "".join(sample).count(letter) / 3_000_000 < 0.42 for letter in "abc")
    assert sample == list(corpus(tmp_path).sample_texts(3_000_000, seed=1))
    assert sample != list(corpus(tmp_path).sample_texts(3_000_000, seed=2))

    weighted = corpus([{"path": short, "weight": 0.1}, {"path": tmp_path / "long.txt", "weight": 0.9}])
    assert Counter("".join(weighted.sample_texts(10_000, seed=1)))["c"] == 9000


def test_the_fingerprint_follows_the_mixture_and_not_validation(tmp_path):
    a, b = write_jsonl(tmp_path / "a.jsonl", unique_texts(20)), write_jsonl(tmp_path / "b.jsonl", ["b", "c"])

    def mixed(first, second, **settings):
        return index([{"path": a, "weight": first}, {"path": b, "weight": second}], **settings).fingerprint

    assert mixed(1, 3) == mixed(0.1, 0.3) == mixed(1, 3, valid=a)
    assert len({mixed(1, 3), mixed(3, 1), mixed(1, 3, valid_fraction=0.01), index([a, b]).fingerprint}) == 4


def test_doubtful_validation_data_draws_a_warning(tmp_path, caplog):
    path = write_jsonl(tmp_path / "valid.jsonl", ["text"])
    copy = write_jsonl(tmp_path / "copy.jsonl", ["text"])
    list(corpus(copy, valid={"path": path, "weight": 2}).sample_texts(10, 0))
    assert "valid.jsonl is in both" in caplog.text and "weights in data.valid" in caplog.text


def test_real_text_comes_back_whole_through_a_trained_tokenizer(sample_data):
    paths = [sample_data / "valid" / name for name in ("en.jsonl", "zh.jsonl")]
    texts = [json.loads(line)["text"] for path in paths for line in path.read_bytes().splitlines()]
    data = corpus(paths)
    tokenizer = train_text_tokenizer(data.sample_texts(20_000, 0), TextTokenizerSettings(vocab_size=600, dropout=0.1))
    indexed = data.index(Tokenizers(tokenizer))

    # Sequences longer than an epoch hold its documents uncut.
    ids = indexed.train_stream(3 * indexed.train_tokens, 0, seed=0).batch([0]).targets.flatten().numpy()
    documents = np.split(ids, np.flatnonzero(ids == tokenizer.end_id) + 1)
    first, second = documents[: len(texts)], documents[len(texts) : 2 * len(texts)]
    assert sorted(map(tokenizer.decode, first)) == sorted(map(tokenizer.decode, second)) == sorted(texts)
    assert set(map(tuple, first)) != set(map(tuple, second))
