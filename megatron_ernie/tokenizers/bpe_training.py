"""Learning the merges of a `BpeTokenizer`.

`tokenizers` proposes merges of whole code units. They then compete for the vocabulary with the merges that make
a code unit from its two bytes, on the same terms: how many tokens each one saves on the sample.
"""

import functools
import json
import re
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Tokenizer, models, trainers

from megatron_ernie._native import split_text
from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.bpe import BYTES, FIRST_MERGE, BpeTokenizer, Merge, utf16

_FEWEST_USES = 2
_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff]+")
# `tokenizers` takes no surrogates, so every code unit travels as the character this far above it.
_SHIFT = 0x10000


def learn_merges(texts: Sequence[str], vocab_size: int, phrase_length: int | None) -> list[Merge]:
    """The merges that shorten `texts` most, up to a vocabulary of `vocab_size`, without long Chinese phrases."""
    if not any(texts):
        raise UserError("There is no text to train the tokenizer on. Check data.train, or name one in tokenizers.text.")
    wanted = vocab_size - FIRST_MERGE
    units = np.unique(np.concatenate([np.unique(np.frombuffer(utf16(text), ">u2")) for text in texts])).tolist()
    # The margin is for the phrase filter. Where it takes more than that, propose again.
    proposals = 2 * wanted
    while True:
        candidates = _propose(texts, units, proposals)
        allowed = _allowed(candidates, phrase_length)
        if len(allowed) - len(units) >= wanted or len(candidates.merges) - len(units) < proposals:
            break
        proposals *= 2
    uses = _count_uses(candidates, texts)
    # A token is used at least as often as any that is built on it, and comes first in a tie, so no part is left out.
    ranked = sorted((token for token in allowed if uses[token] >= _FEWEST_USES), key=lambda token: -uses[token])
    return _renumber(candidates, sorted(ranked[:wanted]))


def _propose(texts: Sequence[str], units: list[int], merges: int) -> BpeTokenizer:
    """A tokenizer with each of `units`, and up to `merges` merges of them."""
    tokenizer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=len(units) + merges, min_frequency=_FEWEST_USES, show_progress=False)
    tokenizer.train_from_iterator(_pieces(texts), trainer)
    ids = {chr(_SHIFT + unit): token for token, unit in enumerate(units, FIRST_MERGE)}
    pairs = [divmod(unit, BYTES) for unit in units]
    for left, right in json.loads(tokenizer.to_str())["model"]["merges"]:
        ids[left + right] = FIRST_MERGE + len(pairs)
        pairs.append((ids[left], ids[right]))
    return BpeTokenizer(pairs)


def _pieces(texts: Sequence[str]) -> Iterator[list[str]]:
    @functools.cache
    def spell(piece: bytes) -> str:
        return "".join(chr(_SHIFT + high * BYTES + low) for high, low in zip(piece[::2], piece[1::2], strict=True))

    return (list(map(spell, split_text(utf16(text)))) for text in texts)


def _allowed(candidates: BpeTokenizer, phrase_length: int | None) -> list[int]:
    """The merged tokens that neither are a long phrase nor are built on one."""
    refused: set[int] = set()
    for token, parts in enumerate(candidates.merges, FIRST_MERGE):
        if not refused.isdisjoint(parts) or (phrase_length and _is_phrase(candidates.decode([token]), phrase_length)):
            refused.add(token)
    return [token for token in range(FIRST_MERGE, candidates.vocab_size) if token not in refused]


def _is_phrase(text: str, length: int) -> bool:
    text = text.removeprefix(" ")
    if len(text) < length or not _HAN.fullmatch(text):
        return False
    import rjieba  # Its dictionary is slow to load, and most corpora never need it.

    return len(rjieba.cut(text)) > 1


def _count_uses(candidates: BpeTokenizer, texts: Sequence[str]) -> list[int]:
    """How often each token is made in encoding `texts`, also on the way to a longer one."""
    uses = np.bincount(candidates.encode(texts)[0], minlength=candidates.vocab_size).tolist()
    for token in reversed(range(FIRST_MERGE, candidates.vocab_size)):
        for part in candidates.merges[token - FIRST_MERGE]:
            uses[part] += uses[token]
    return uses


def _renumber(candidates: BpeTokenizer, kept: list[int]) -> list[Merge]:
    ids = {old: new for new, old in enumerate([*range(FIRST_MERGE), *kept])}
    merges = (candidates.merges[token - FIRST_MERGE] for token in kept)
    return [(ids[left], ids[right]) for left, right in merges]
