"""A tokenizer whose ids can be read by eye, and ways to write corpora and to read batches back."""

import json
from random import Random

import numpy as np

from megatron_ernie.data.corpus import Corpus
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.tokenizers.bundle import Tokenizers

START, END, FILLER = 1, 2, 3


class CharacterTokenizer:
    """One id for each character. Its dropout adds fillers, so that variants differ in length as real ones do."""

    start_id, end_id = START, END

    def __init__(self, dropout=0.0, vocab_size=2**16, name="characters"):
        self.dropout, self.vocab_size, self.fingerprint = dropout, vocab_size, f"{name} {dropout} {vocab_size}"
        self.batch_sizes = []

    def encode(self, texts, seeds=None):
        self.batch_sizes.append(sum(map(len, texts)))
        if seeds is not None:
            texts = [self._fill(text, Random(seed)) for text, seed in zip(texts, seeds, strict=True)]
        return np.array([ord(c) for text in texts for c in text], np.int32), np.array(list(map(len, texts)), np.int64)

    def decode(self, ids):
        return "".join(chr(token) for token in ids if token != FILLER)

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)

    def _fill(self, text, random):
        return "".join(character + chr(FILLER) * (random.random() < self.dropout) for character in text)


def unique_texts(count, longest=30, first=1000, seed=0):
    """Texts in which no character occurs twice, so that each id names one position."""
    lengths = np.random.default_rng(seed).integers(1, longest + 1, count)
    return [
        "".join(map(chr, range(first + end - n, first + end))) for n, end in zip(lengths, lengths.cumsum(), strict=True)
    ]


def write_jsonl(path, texts, key="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({key: text}) + "\n" for text in texts))
    return path


def flip(path, place=None):
    """One bit, in the middle of the file by default."""
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 1
    path.write_bytes(content)


def corpus(train, **settings):
    return Corpus(DataSettings(train=train, **settings))


def index(train, tokenizer=None, **settings):
    return corpus(train, **settings).index(Tokenizers(tokenizer or CharacterTokenizer()))


def steps_of(documents):
    """The (input, target) pairs that `documents`, as texts or lists of ids, should give: sorted."""
    framed = ([START, *(map(ord, ids) if isinstance(ids, str) else ids), END] for ids in documents)
    return sorted((ids[n], ids[n + 1]) for ids in framed for n in range(len(ids) - 1))


def steps_in(batch):
    """The (input, target) pairs of a batch's real positions, in order."""
    return list(zip(batch.tokens[batch.real].tolist(), batch.targets[..., 0][batch.real].tolist(), strict=True))


def first_epoch(indexed, seq_len=16):
    stream = indexed.train_stream(seq_len, 0, seed=0)
    return sorted(steps_in(stream.batch(range(-(-indexed.train_tokens // seq_len))))[: indexed.train_tokens])


def validation(indexed, seq_len=16):
    stream = indexed.valid_stream(seq_len, 0)
    return sorted(steps_in(stream.batch(range(stream.sequences))))
