import struct
from itertools import pairwise

import numpy as np
import pytest
import torch

from megatron_ernie.errors import UserError
from tests.data.support import END, CharacterTokenizer, corpus, first_epoch, index, steps_of, validation, write_jsonl
from tests.support.peers import megatron_indexed_dataset


@pytest.fixture(scope="module")
def peer():
    return megatron_indexed_dataset()


@pytest.fixture
def build(peer, tmp_path, monkeypatch):
    """Writes documents, each a list of sequences, with megatron-core's builder."""
    monkeypatch.setattr("megatron_ernie.data.reading.megatron._CHUNK", 7)

    def build(documents, dtype=np.uint16, name="corpus_text_document"):
        builder = peer.IndexedDatasetBuilder(str(tmp_path / f"{name}.bin"), dtype)
        for sequences in documents:
            for sequence in sequences:
                builder.add_item(torch.tensor(sequence))
            builder.end_document()
        builder.finalize(str(tmp_path / f"{name}.idx"))
        return tmp_path / name

    return build


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_documents_are_those_that_megatron_reads(peer, build, cache, dtype):
    random = np.random.default_rng(0)
    documents = [[random.integers(5, 120, random.integers(9)).tolist() for _ in range(n % 4)] for n in range(61)]
    prefix = build(documents, dtype)
    dataset = peer.IndexedDataset(str(prefix))
    bounds = dataset.document_indices.tolist()
    expected = [[int(id) for n in range(a, b) for id in dataset[n]] for a, b in pairwise(bounds)]

    indexed = index(prefix, valid=prefix)
    assert first_epoch(indexed) == validation(indexed) == steps_of(filter(None, expected))
    assert not list(cache.rglob("*.tokens"))


def test_an_end_id_is_not_doubled(build):
    prefix = build([[[5, 6, END]], [[7]], [[8], [9, END]], [[END]]])
    assert first_epoch(index(prefix)) == steps_of([[5, 6], [7], [8, 9], []])


def test_a_pair_mixes_with_text_and_asks_for_a_named_tokenizer(build, tmp_path):
    prefix, text = build([[[5, 6]]]), write_jsonl(tmp_path / "a.jsonl", ["ab"])
    assert corpus(text).needs_named_tokenizer is None
    assert corpus(text, valid=prefix).needs_named_tokenizer == prefix.with_suffix(".idx")
    assert first_epoch(index(tmp_path, CharacterTokenizer(dropout=1e-9))) == steps_of([[5, 6], "ab"])


def test_a_fraction_of_a_pair_is_held_out(build):
    documents = [[n, n + 1000] for n in range(10, 410)]
    indexed = index(build([[document] for document in documents]), valid_fraction=0.25)
    assert sorted(first_epoch(indexed) + validation(indexed)) == steps_of(documents)
    assert 70 < len(validation(indexed)) / 3 < 130


@pytest.mark.parametrize("token", [-1, 100])
def test_ids_outside_the_tokenizer_are_refused(build, token):
    prefix = build([[[5] * 30], [[99, token, 0]], [[5] * 30]], np.int32)
    with pytest.raises(UserError, match=f"corpus_text_document holds the token id {token}.* 0 to 99"):
        index(prefix, CharacterTokenizer(vocab_size=100))


def test_a_changed_bin_file_is_seen(build, monkeypatch):
    monkeypatch.setattr("megatron_ernie.data.indexing.stamps.SETTLING_SECONDS", -1)
    prefix = build([[[5, 6]]])
    before = index(prefix)
    prefix.with_suffix(".bin").write_bytes(struct.pack("<2H", 5, END))
    assert index(prefix).fingerprint != before.fingerprint
    assert first_epoch(index(prefix)) == steps_of([[5]])


@pytest.mark.parametrize(
    ("ending", "damage", "cause"),
    [
        (".bin", None, "no .bin file"),
        (".bin", lambda data: data[:-2], "needs corpus_text_document.bin to be 10 bytes"),
        (".bin", lambda data: b"", "needs corpus_text_document.bin"),
        (".idx", lambda data: data[:-8], "would be 82 bytes"),
        (".idx", lambda data: b"plain text", "does not begin"),
        (".idx", lambda data: data[:17] + b"\7" + data[18:], "not integers"),
    ],
)
def test_a_broken_pair_is_refused_at_once(build, ending, damage, cause):
    prefix = build([[[5, 6]], [[7, 8, 9]]])
    path = prefix.with_suffix(ending)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(UserError, match=cause):
        corpus(prefix)


def test_no_damaged_byte_of_an_index_crashes_or_loses_a_token(build):
    prefix = build([[[5, 6], [7]], [[8, 9, 10]], [[11]]] * 3)
    path = prefix.with_suffix(".idx")
    clean, refused = path.read_bytes(), 0
    for offset in range(len(clean)):
        for flip in 1, 128:
            path.write_bytes(clean[:offset] + bytes([clean[offset] ^ flip]) + clean[offset + 1 :])
            try:
                targets = [target for _, target in first_epoch(index(prefix)) if target != END]
            except UserError:
                refused += 1
            else:
                assert sorted(targets) == sorted([*range(5, 12)] * 3)
    assert refused > len(clean)
