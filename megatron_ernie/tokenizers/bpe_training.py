"""Learning the merges of a `BpeTokenizer`.

Plain BPE proposes merges of whole code units. They then compete for the vocabulary with the merges that make
a code unit from its two bytes, on the same terms: how many tokens each one saves on the sample.
"""

import re
from collections.abc import Sequence

from megatron_ernie._native import BpeTrainer
from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.bpe import FIRST_MERGE, BpeTokenizer, Merge, utf16

_FEWEST_USES = 2
_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff]+")


def learn_merges(texts: Sequence[str], vocab_size: int, phrase_length: int | None) -> list[Merge]:
    """The merges that shorten `texts` most, up to a vocabulary of `vocab_size`, without long Chinese phrases."""
    if not any(texts):
        raise UserError("There is no text to train the tokenizer on. Check data.train, or name one in tokenizers.text.")
    trainer = BpeTrainer([utf16(text) for text in texts], _FEWEST_USES)
    wanted, units = vocab_size - FIRST_MERGE, len(trainer.merges)
    # The margin is for the phrase filter. Where it takes more than that, propose more.
    proposals = 2 * wanted
    while True:
        trainer.grow(units + proposals)
        merges, uses = trainer.merges, trainer.uses
        allowed = _allowed(BpeTokenizer(merges), phrase_length)
        if len(allowed) - units >= wanted or len(merges) - units < proposals:
            break
        proposals *= 2
    # A token is used at least as often as any that is built on it, and comes first in a tie, so no part is left out.
    ranked = sorted((token for token in allowed if uses[token] >= _FEWEST_USES), key=lambda token: -uses[token])
    return _renumber(merges, sorted(ranked[:wanted]))


def _allowed(candidates: BpeTokenizer, phrase_length: int | None) -> list[int]:
    """The merged tokens that neither are a long phrase nor are built on one."""
    refused: set[int] = set()
    for token, parts in enumerate(candidates.merges, FIRST_MERGE):
        if not refused.isdisjoint(parts) or (phrase_length and _is_phrase(candidates.tokens[token], phrase_length)):
            refused.add(token)
    return [token for token in range(FIRST_MERGE, candidates.vocab_size) if token not in refused]


def _is_phrase(token: bytes, length: int) -> bool:
    text = token.decode("utf-16-be", "replace").removeprefix(" ")
    if len(text) < length or not _HAN.fullmatch(text):
        return False
    import rjieba  # Its dictionary is slow to load, and most corpora never need it.

    return len(rjieba.cut(text)) > 1


def _renumber(merges: list[Merge], kept: list[int]) -> list[Merge]:
    ids = {old: new for new, old in enumerate([*range(FIRST_MERGE), *kept])}
    return [(ids[left], ids[right]) for left, right in (merges[token - FIRST_MERGE] for token in kept)]
