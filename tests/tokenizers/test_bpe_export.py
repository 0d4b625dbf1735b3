import re

import pytest
from tokenizers import Tokenizer

from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.bpe import BpeTokenizer
from megatron_ernie.tokenizers.bpe_export import as_tokenizers
from megatron_ernie.tokenizers.settings import TextTokenizerSettings
from megatron_ernie.tokenizers.text import train_text_tokenizer
from tests.tokenizers.texts import AWKWARD, CHINESE, corpus, encode_each, jumbled


@pytest.fixture(scope="module")
def ours():
    return train_text_tokenizer(corpus(), TextTokenizerSettings(vocab_size=1200))


@pytest.fixture(scope="module")
def theirs(ours):
    return Tokenizer.from_str(as_tokenizers(ours).to_str())


def test_ids_are_ours_also_for_characters_outside_the_vocabulary(ours, theirs):
    sampled = [*range(0x200), *range(0x200, 0xD800, 7), *range(0xE000, 0x40000, 41), *range(0xE0000, 0xE0200)]
    texts = [*AWKWARD, *jumbled(300), *corpus()[:8], "😀😁 🤖👨𠮷", "".join(map(chr, sampled))]
    texts = [re.sub("[\U00040000-\U000dffff\U000e0200-\U0010ffff]", "", text) for text in texts]
    for text, ids in zip(texts, encode_each(ours, texts), strict=True):
        assert theirs.encode(text).ids == [ours.start_id, *ids]
    assert theirs.get_vocab_size() == ours.vocab_size


@pytest.mark.parametrize("point", [0x40000, 0xF0041, 0xFD83D, 0x100000, 0x100001, 0x10FFFF], ids=hex)
def test_a_character_that_is_not_covered_is_an_error_and_never_a_wrong_id(theirs, point):
    with pytest.raises(Exception, match="unassigned or private plane"):
        theirs.encode(f"a{chr(point)}b")


def test_text_in_the_vocabulary_decodes_and_the_rest_is_marked(ours, theirs):
    known = f"{CHINESE}\n  the end 😀 👨"
    assert theirs.decode([*ours.encode_prompt(f"{known} 龘."), ours.end_id]) == f"{known} \ufffd."


def test_two_ids_for_one_text_are_refused():
    with pytest.raises(UserError, match="same text"):
        as_tokenizers(BpeTokenizer([(0, 97), (258, 258), (258, 259), (259, 258)]))
