"""Comparing a transcript with its reference, word by word."""

import re
import unicodedata
from collections.abc import Sequence

_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
_UNSPACED = "\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
"""Chinese characters, and the kana that Japanese writes among them."""
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def words_of(text: str) -> list[str]:
    """In lower case. An apostrophe is dropped, other punctuation parts words, and a Chinese character is a word."""
    kept = (each for each in unicodedata.normalize("NFKC", text).lower() if each not in _APOSTROPHES)
    return _WORD.findall("".join(" " if unicodedata.category(each)[0] == "P" else each for each in kept))


def count_errors(reference: Sequence[str], transcript: Sequence[str]) -> int:
    """The fewest substitutions, deletions and insertions that turn one into the other."""
    above = list(range(len(transcript) + 1))
    for wanted in reference:
        row = [above[0] + 1]
        for place, word in enumerate(transcript):
            row.append(min(above[place] + (word != wanted), above[place + 1] + 1, row[place] + 1))
        above = row
    return above[-1]
