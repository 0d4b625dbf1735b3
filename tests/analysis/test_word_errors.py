import pytest

from megatron_ernie.analysis.word_errors import count_errors, words_of


@pytest.mark.parametrize(
    ("reference", "transcript", "words", "errors"),
    [
        ("Don\N{RIGHT SINGLE QUOTATION MARK}t STOP, twenty-one!", " don't stop twenty one", 4, 0),
        ("the cat sat on the mat", "cat sit on on the mat", 6, 3),
        ("k i t t e n", "s i t t i n g", 6, 3),
        ("yes", "", 1, 1),
        ("yes", "no no no", 1, 3),
        ("我爱\N{FULLWIDTH COMMA}GPU集群。", "我 爱 gpu 机群", 5, 1),
        ("नमस्ते दुनिया", "नमस्ते", 2, 1),
    ],
)
def test_words_and_errors_are_counted_as_by_hand(reference, transcript, words, errors):
    assert len(words_of(reference)) == words
    assert count_errors(words_of(reference), words_of(transcript)) == errors
