import collections
import copy
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from megatron_ernie._native import split_text
from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.bpe import TEXT_TOKENIZER, BpeTokenizer
from megatron_ernie.tokenizers.bpe_export import PIECE
from megatron_ernie.tokenizers.settings import TextTokenizerSettings
from megatron_ernie.tokenizers.text import load_text_tokenizer, train_text_tokenizer
from tests.tokenizers.texts import AWKWARD, CHINESE, corpus, encode_each, jumbled

TEXTS = [*AWKWARD, CHINESE, *jumbled(500), *corpus()[:8]]


@pytest.fixture(scope="module")
def tokenizer():
    return train_text_tokenizer(corpus(), TextTokenizerSettings(vocab_size=1200, dropout=0.3))


def pieces(text):
    return [piece for piece, _ in pre_tokenizers.Split(Regex(PIECE), "isolated").pre_tokenize_str(text)]


def test_text_splits_as_the_regular_expression_does():
    every_unit = "".join(f"a{chr(point)}." for point in range(0x10000) if not 0xD800 <= point < 0xE000)
    for text in [*TEXTS, every_unit]:
        assert [piece.decode("utf-16-be") for piece in split_text(text.encode("utf-16-be"))] == pieces(text)


def test_ids_equal_those_of_the_tokenizers_library(tokenizer):
    # A low byte gets a symbol of its own, which is how that library is kept from merging across a code unit's edge.
    def spell(data):
        return "".join(chr(byte + 256 * (index % 2)) for index, byte in enumerate(data))

    symbols = [*map(chr, range(256)), "start", "end"]
    merges = []
    for left, right in tokenizer.merges:
        merges.append((symbols[left], chr(256 + right) if right < 256 else symbols[right]))
        symbols.append("".join(merges[-1]))
    low_bytes = [chr(256 + byte) for byte in range(256)]
    peer = Tokenizer(models.BPE({symbol: token for token, symbol in enumerate(symbols + low_bytes)}, merges))
    for text, ids in zip(TEXTS, encode_each(tokenizer, TEXTS), strict=True):
        expected = peer.encode([spell(piece.encode("utf-16-be")) for piece in pieces(text)], is_pretokenized=True).ids
        assert ids == [token % len(symbols) for token in expected]


@pytest.mark.parametrize("seeds", [None, range(len(TEXTS))], ids=["plain", "dropout"])
def test_every_string_round_trips_without_special_tokens(tokenizer, seeds):
    for text, ids in zip(TEXTS, encode_each(tokenizer, TEXTS, seeds), strict=True):
        assert tokenizer.decode([tokenizer.start_id, *ids, tokenizer.end_id]) == text
        assert not {tokenizer.start_id, tokenizer.end_id} & set(ids)


FRAGMENTS = st.one_of(st.text(max_size=12), st.sampled_from([*AWKWARD, CHINESE, " the function", "\r\n"]))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.lists(FRAGMENTS, max_size=6).map("".join), st.integers(0, 2**64 - 1)), max_size=5))
def test_any_texts_round_trip_with_any_seeds(tokenizer, cases):
    texts, seeds = [text for text, _ in cases], [seed for _, seed in cases]
    for encoded in encode_each(tokenizer, texts), encode_each(tokenizer, texts, seeds):
        assert list(map(tokenizer.decode, encoded)) == texts
        assert not {tokenizer.start_id, tokenizer.end_id} & {token for ids in encoded for token in ids}


def test_lone_surrogates_decode_as_replacement_characters(tokenizer):
    ids, _ = tokenizer.encode(["a\ud83d b\ude00c\ud800"])
    assert tokenizer.decode(ids) == "a\ufffd b\ufffdc\ufffd"


@pytest.mark.parametrize("unit", ["ab", "北京", "😀", " ", "\ud800"], ids=ascii)
def test_a_huge_unspaced_text_is_cut_into_short_pieces(tokenizer, unit):
    text = unit * 500_000
    assert max(map(len, split_text(text.encode("utf-16-be", "surrogatepass")))) <= 256
    assert tokenizer.decode(tokenizer.encode([text], [1])[0]) == text.replace("\ud800", "\ufffd")


def test_stray_bytes_damage_nothing_that_follows(tokenizer):
    english, chinese = encode_each(tokenizer, ["the function", CHINESE])
    for stray in range(256):
        ids = [stray, *english, stray, *chinese, stray, *english, stray]
        assert tokenizer.decode(ids) == f"\ufffdthe function\ufffd{CHINESE}\ufffdthe function\ufffd"


@pytest.mark.parametrize("token", [-1, 1200])
def test_an_id_outside_the_vocabulary_is_refused(tokenizer, token):
    with pytest.raises(UserError, match=f"Token id {token} "):
        tokenizer.decode([300, token])


def test_encode_gives_flat_int32_ids_and_int64_lengths(tokenizer):
    for texts, expected in [([], []), (["", "\u1234", ""], [0, 2, 0])]:
        ids, lengths = tokenizer.encode(texts)
        assert (ids.dtype, ids.shape, lengths.dtype) == (np.int32, (sum(expected),), np.int64)
        assert lengths.tolist() == expected


def test_a_texts_ids_depend_only_on_the_text_and_its_seed(tokenizer):
    texts = corpus()[:25] * 2  # Enough for several threads.
    seeds = np.arange(2**64 - len(texts), 2**64, dtype=np.uint64)
    together = encode_each(tokenizer, texts, seeds)
    assert together == [encode_each(tokenizer, [text], [int(seed)])[0] for text, seed in zip(texts, seeds, strict=True)]
    assert all(first != second for first, second in zip(together[:25], together[25:], strict=True))
    with pytest.raises(ValueError, match="one seed for each text"):
        tokenizer.encode(texts, seeds[1:])


def test_dropout_follows_the_distribution_of_the_published_algorithm():
    a, b, ab, ba, abab, aba = range(258, 264)
    made = {(a, b): ab, (b, a): ba, (ab, ab): abab, (ab, a): aba}
    chance, draws = 0.4, 40_000

    def outcomes(word, weight):
        """At each step, every possible merge is dropped independently and the earliest survivor is made."""
        for token, at in sorted((made[word[i : i + 2]], i) for i in range(len(word)) if word[i : i + 2] in made):
            yield from outcomes((*word[:at], token, *word[at + 2 :]), weight * (1 - chance))
            weight *= chance
        yield word, weight

    expected = collections.Counter()
    for word, weight in outcomes((a, b, a, b, a), draws):
        expected[word] += weight
    tokenizer = BpeTokenizer([(0, ord("a")), (0, ord("b")), *made], chance)
    seen = collections.Counter(map(tuple, encode_each(tokenizer, ["ababa"] * draws, range(draws))))
    assert seen.keys() == expected.keys()
    for word, count in expected.items():
        assert abs(seen[word] - count) < 4 * count**0.5


def test_a_saved_or_copied_tokenizer_is_the_same(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "new" / "text")
    loaded = [load_text_tokenizer(tmp_path / "new" / name) for name in ("text", "text/bpe.json")]
    for other in [*loaded, copy.deepcopy(tokenizer)]:
        assert (other.fingerprint, other.dropout, other.vocab_size) == (tokenizer.fingerprint, 0.3, 1200)
        assert encode_each(other, TEXTS, range(len(TEXTS))) == encode_each(tokenizer, TEXTS, range(len(TEXTS)))
    assert BpeTokenizer(tokenizer.merges[:-1], 0.3).fingerprint != tokenizer.fingerprint


def test_a_saved_tokenizer_takes_another_dropout_but_no_other_end_token(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    plain = load_text_tokenizer(tmp_path, TextTokenizerSettings(path=str(tmp_path), dropout=0))
    assert encode_each(plain, TEXTS, range(len(TEXTS))) == encode_each(tokenizer, TEXTS)
    assert plain.fingerprint != tokenizer.fingerprint
    with pytest.raises(UserError, match="end_token"):
        load_text_tokenizer(tmp_path, TextTokenizerSettings(path=str(tmp_path), end_token="</s>"))


def test_a_version_1_file_keeps_its_meaning(tmp_path):
    TEXT_TOKENIZER.write(tmp_path / "bpe.json", {"dropout": 0, "merges": ["0 104", "0 105", "258 259"]})
    loaded = load_text_tokenizer(tmp_path)
    assert (loaded.start_id, loaded.end_id, loaded.vocab_size) == (256, 257, 261)
    assert encode_each(loaded, ["hih北"]) == [[260, 258, 0x53, 0x17]]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dropout": 1}, "dropout"),
        ({"merges": [f"0 {2**40}"]}, "merges"),
        ({"merges": ["0 97", "258 259"]}, "token 259"),
        ({"merges": ["0 97", "258 0"]}, "token 259"),
        ({"merges": ["0 97"] + [f"{token} {token}" for token in range(258, 270)]}, "token 266"),
    ],
)
def test_a_wrong_file_is_named_with_the_reason(tmp_path, change, reason):
    TEXT_TOKENIZER.write(tmp_path / "bpe.json", {"dropout": 0, "merges": []} | change)
    with pytest.raises(UserError, match=rf"bpe\.json is wrong at .*{reason}"):
        load_text_tokenizer(tmp_path)


def test_tokenizers_do_not_import_torch():
    check = "import sys, megatron_ernie.tokenizers.text; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
