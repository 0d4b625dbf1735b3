import json
import random
import re
from collections import Counter

import pytest
import rjieba
from tokenizers import Tokenizer, models, trainers

from megatron_ernie._native import BpeTrainer, split_text
from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.bpe import BpeTokenizer, utf16
from megatron_ernie.tokenizers.settings import TextTokenizerSettings
from megatron_ernie.tokenizers.text import train_text_tokenizer
from tests.tokenizers.texts import CHINESE, corpus


def train(texts, **settings):
    return train_text_tokenizer(iter(texts), TextTokenizerSettings(**settings))


def vocabulary(tokenizer):
    return {tokenizer.decode([token]) for token in range(258, tokenizer.vocab_size)}


def read_sample(sample_data, split):
    files = [sample_data / split / f"{language}.jsonl" for language in ("en", "zh")]
    return [json.loads(line)["text"] for file in files for line in file.read_bytes().splitlines()]


@pytest.mark.parametrize("letters", ["a", "ab ", "abc北京 1,"])
def test_proposals_are_those_of_tokenizers_and_their_uses_are_those_of_encoding(letters):
    rng = random.Random(0)
    texts = ["".join(rng.choices(letters, k=rng.randrange(200))) for _ in range(100)]
    peer = Tokenizer(models.BPE())
    pieces = [[piece.decode("utf-16-be") for piece in split_text(utf16(text))] for text in texts]
    peer.train_from_iterator(pieces, trainers.BpeTrainer(vocab_size=400, min_frequency=2, show_progress=False))
    trainer = BpeTrainer(list(map(utf16, texts)), 2)
    for size in (20, 400):
        trainer.grow(size)
    ours = BpeTokenizer(trainer.merges)
    assert {ours.decode([258 + token]): token for token in range(len(ours.merges))} == peer.get_vocab()

    def made(token):
        return [] if token < 258 else [token, *(each for part in ours.merges[token - 258] for each in made(part))]

    uses = Counter(each for token in ours.encode(texts)[0].tolist() for each in made(token))
    assert trainer.uses == [uses[token] for token in range(ours.vocab_size)]


def test_training_is_repeatable_in_any_order_of_texts():
    shuffled = corpus()
    random.Random(0).shuffle(shuffled)
    assert train(corpus(), vocab_size=1000).merges == train(shuffled, vocab_size=1000).merges


@pytest.mark.parametrize("vocab_size", [258, 259, 300, 1000])
def test_the_vocabulary_has_the_size_asked_for_even_below_the_number_of_characters(vocab_size):
    assert train(corpus(), vocab_size=vocab_size).vocab_size == vocab_size


def test_a_small_corpus_gives_only_the_tokens_that_it_uses_twice():
    assert vocabulary(train(["ab", "ab", "ac", "", "\ud800"])) == {"a", "b", "ab"}


def test_characters_and_merges_compete_by_the_tokens_they_save():
    texts = ["ab"] * 9 + ["北"] * 5 + ["ba"] * 3 + ["京"] * 2
    ranked = ["a", "b", "ab", "北", "ba", "京"]
    for kept in range(2, 7):
        assert vocabulary(train(texts, vocab_size=258 + kept)) == set(ranked[:kept])


@pytest.mark.parametrize("texts", [[], ["", ""]])
def test_no_text_is_refused(texts):
    with pytest.raises(UserError, match="no text"):
        train(texts)


def test_long_chinese_phrases_stay_out_but_long_words_do_not():
    assert {"我们今天去北京大学", "莫名其妙"} <= vocabulary(train([CHINESE] * 5, phrase_length=None))
    filtered = vocabulary(train([CHINESE] * 5))
    assert "莫名其妙" in filtered
    assert [token for token in filtered if len(token) >= 4 and len(rjieba.cut(token)) > 1] == []


def test_filtered_phrases_are_replaced_however_many_there_are():
    rng = random.Random(0)
    phrases = [" " + "".join(rng.choices("的了在是", k=40)) for _ in range(30)]
    tokenizer = train(phrases * 50 + corpus()[:3], vocab_size=500)
    assert tokenizer.vocab_size == 500
    for token in vocabulary(tokenizer):
        assert all(len(rjieba.cut(phrase)) == 1 for phrase in re.findall("[的了在是]{4,}", token))


def test_real_text_compresses_as_well_as_with_unconstrained_byte_merges(sample_data):
    def pieces(text):
        return [piece.decode("latin-1") for piece in split_text(text.encode("utf-16-be"))]

    texts, held_out = read_sample(sample_data, "train"), read_sample(sample_data, "valid")
    peer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=4094, initial_alphabet=list(map(chr, range(256))), show_progress=False)
    peer.train_from_iterator(map(pieces, texts), trainer)
    expected = sum(len(peer.encode(pieces(text), is_pretokenized=True)) for text in held_out)
    assert len(train(texts, vocab_size=4096).encode(held_out)[0]) <= expected
