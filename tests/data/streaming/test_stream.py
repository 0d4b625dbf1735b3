from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from megatron_ernie.data.streaming import text_tape
from megatron_ernie.training.loop.feed import deal_samples
from tests.data.support import (
    END,
    FILLER,
    START,
    CharacterTokenizer,
    index,
    steps_in,
    steps_of,
    unique_texts,
    validation,
    write_jsonl,
)

TEXTS = [*unique_texts(120), *unique_texts(3, longest=400, first=9000)]


@pytest.fixture
def indexed(tmp_path, monkeypatch):
    """Several shards, and windows shorter than the longest documents."""
    monkeypatch.setattr("megatron_ernie.data.indexing.text.BUNDLE_CHARACTERS", 1)
    monkeypatch.setattr(text_tape, "WINDOW_SEQUENCES", 8)
    for part in range(4):
        write_jsonl(tmp_path / f"{part}.jsonl", TEXTS[part::4])
    return index(tmp_path, valid=tmp_path)


@pytest.mark.parametrize("seq_len", [1, 7, 16, 64, 6000])
def test_each_epoch_trains_every_position_once_in_a_new_order(indexed, seq_len):
    size = len(steps_of(TEXTS))
    batch = indexed.train_stream(seq_len, 0, seed=3).batch(range(3 * size // seq_len + 1))
    steps = steps_in(batch)
    epochs = [steps[n * size : (n + 1) * size] for n in range(3)]

    assert indexed.train_tokens == size
    assert batch.real.all() and batch.weights.all()
    assert all(sorted(epoch) == steps_of(TEXTS) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("seed", range(12))
def test_any_text_is_trained_once_an_epoch_on_any_ranks_and_across_any_resume(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    seq_len, global_batch, files, window = random.integers(1, [70, 10, 4, 12]).tolist()
    monkeypatch.setattr("megatron_ernie.data.indexing.text.BUNDLE_CHARACTERS", 1)
    monkeypatch.setattr(text_tape, "WINDOW_SEQUENCES", window)
    texts = unique_texts(random.integers(files, 40), longest=random.integers(1, 150), seed=seed)
    for part in range(files):
        write_jsonl(tmp_path / f"{part}.jsonl", texts[part::files])
    epoch, trained = steps_of(texts), {}
    steps = -(-2 * len(epoch) // (seq_len * global_batch))
    resumed = random.integers(steps + 1)
    for launch in range(resumed), range(resumed, steps):
        ranks, indexed = random.integers(1, 6), index(tmp_path)
        for rank in range(ranks):
            dealt = (
                deal_samples(range(step * global_batch, (step + 1) * global_batch), ranks, rank) for step in launch
            )
            samples = [sample for share in dealt for sample in share]
            rows = indexed.train_stream(seq_len, 0, seed).batch(samples).split(1)
            trained |= {sample: steps_in(row) for sample, row in zip(samples, rows, strict=True)}

    assert not trained.pop(-1, [])
    pairs = [pair for sample in range(steps * global_batch) for pair in trained[sample]]
    assert sorted(pairs[: len(epoch)]) == sorted(pairs[len(epoch) : 2 * len(epoch)]) == epoch


def test_a_late_epoch_is_as_whole_as_the_first(indexed):
    size, seq_len = indexed.train_tokens, 16
    first, skip = divmod(10**12 * size + size, seq_len)
    steps = steps_in(indexed.train_stream(seq_len, 0, seed=0).batch(range(first, first + size // seq_len + 2)))
    assert sorted(steps[skip : skip + size]) == steps_of(TEXTS)


def test_only_the_end_of_a_sequence_cuts_a_document(indexed):
    batch = indexed.train_stream(16, 0, seed=0).batch(range(500))
    restarts = batch.positions[:, 1:, 0] == 0
    assert torch.equal(restarts, batch.tokens[:, 1:] == START)
    assert torch.equal(restarts, batch.targets[:, :-1, 0] == END)
    assert (batch.tokens[:, 0] != START).any()


def test_mtp_targets_pass_a_cut_but_never_the_end_of_their_document(indexed):
    future = {ord(text[n]): [*map(ord, text[n:]), END] for text in TEXTS for n in range(len(text))} | {END: [END]}
    batch = indexed.train_stream(8, 2, seed=0).batch(range(400))
    for targets, weights in zip(
        batch.targets.flatten(0, 1).tolist(), batch.weights.flatten(0, 1).tolist(), strict=True
    ):
        expected = future[targets[0]][:3]
        assert targets[: len(expected)] == expected
        assert weights == [1] * len(expected) + [0] * (3 - len(expected))


def test_a_sample_is_the_same_in_any_batch_order_or_thread(indexed):
    together = indexed.train_stream(16, 1, seed=5).batch(range(300))
    stream = indexed.train_stream(16, 1, seed=5)
    groups = np.array_split(np.random.default_rng(0).permutation(300), 70)
    with ThreadPoolExecutor(4) as pool:
        for samples, batch in zip(groups, pool.map(stream.batch, groups), strict=True):
            assert all(torch.equal(value, together.tensors()[name][samples]) for name, value in batch.tensors().items())
    assert not torch.equal(indexed.train_stream(16, 1, seed=6).batch(range(300)).tokens, together.tokens)


def test_neighbours_in_a_file_are_not_neighbours_in_the_stream(tmp_path):
    texts = unique_texts(3000)
    tokens = index(write_jsonl(tmp_path / "sorted.jsonl", texts)).train_stream(32, 0, seed=0).batch(range(200)).targets
    ids = tokens.flatten()
    before, after = ids[:-2][ids[1:-1] == END], ids[2:][ids[1:-1] == END]
    assert (after == before + 1).float().mean() < 0.02
    tenths = ((ids[ids != END] - 1000) * 10 // sum(map(len, texts))).bincount()
    assert len(tenths) == 10 and tenths.min() > tenths.sum() / 30


def test_sample_minus_one_is_padding(indexed):
    for stream in indexed.train_stream(16, 1, seed=0), indexed.valid_stream(16, 1):
        batch = stream.batch([-1, 4])
        assert torch.equal(batch.tokens[1], stream.batch([4]).tokens[0])
        assert not batch.real[0].any() and not batch.weights[0].any()
        assert torch.equal(batch.intervals[0, ..., 0], batch.intervals[0, ..., 1])
        with pytest.raises(IndexError):
            stream.batch([-2])


@pytest.mark.parametrize("weights", [(1, 1), (0.7, 0.2, 0.1), (1, 50, 3, 8, 0.5)])
def test_weights_count_positions_and_each_source_runs_its_own_epochs(tmp_path, weights):
    sources = [unique_texts(20, longest=3 + 6 * n, first=1000 * (n + 1)) for n in range(len(weights))]
    entries = [{"path": write_jsonl(tmp_path / f"{n}.jsonl", sources[n]), "weight": w} for n, w in enumerate(weights)]
    steps = steps_in(index(entries).train_stream(32, 0, seed=0).batch(range(2000)))
    origin = np.array([max(step) // 1000 - 1 for step in steps])

    for number, weight in enumerate(weights):
        due = np.arange(1, len(steps) + 1) * weight / sum(weights)
        assert np.abs((origin == number).cumsum() - due).max() <= 2 * 32
        epoch = steps_of(sources[number])
        own = [step for step, source in zip(steps, origin, strict=True) if source == number]
        assert sorted(own[: len(epoch)]) == epoch


def test_epochs_take_turns_over_the_dropout_variants_and_validation_has_none(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    indexed = index(path, CharacterTokenizer(dropout=0.3), valid=path, dropout_variants=3)
    steps = steps_in(indexed.train_stream(16, 0, seed=0).batch(range(1000)))

    epochs = []
    for epoch in range(4):
        size = indexed.sources[0].variants[epoch % 3][0].positions
        epochs.append(sorted(steps[:size]))
        del steps[:size]
        targets = sorted(target for _, target in epochs[-1] if target != FILLER)
        assert targets == sorted(target for _, target in steps_of(TEXTS))
    assert epochs[0] == epochs[3] and len(set(map(tuple, epochs))) == 3
    assert len(validation(indexed)) == len(steps_of(TEXTS)) < indexed.train_tokens


@pytest.mark.parametrize("seq_len", [1, 16, 100, 6000])
def test_validation_covers_every_position_once_and_pads_only_its_end(indexed, seq_len):
    stream = indexed.valid_stream(seq_len, 0)
    batch, size = stream.batch(range(stream.sequences)), len(steps_of(TEXTS))
    assert sorted(steps_in(batch)) == steps_of(TEXTS)
    assert batch.real.flatten()[:size].all() and batch.real[-1].any()
    with pytest.raises(IndexError):
        stream.batch([stream.sequences])


def test_any_prefix_of_validation_is_a_fair_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(text_tape, "WINDOW_SEQUENCES", 8)
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", [name * 15] * count) for name, count in (("a", 3000), ("b", 1000))]
    tokens = index(paths[0], valid=paths).valid_stream(32, 0).batch(range(400)).tokens
    for prefix in 8, 20, 100, 400:
        counts = Counter(tokens[:prefix].flatten().tolist())
        assert abs(counts[ord("b")] / 30 - prefix / 4) <= 3
