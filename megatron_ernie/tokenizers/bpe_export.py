"""The built-in BPE as a tokenizer.json, which gives the same ids in `tokenizers` and transformers with no custom code.

Their BPE starts from characters, and its byte fallback is UTF-8. So a normalizer first rewrites each character that is
not one token as stand-ins for the tokens that we would start from: its UTF-16BE bytes, or its surrogates.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.bpe import BYTES, BpeTokenizer
from megatron_ernie.tokenizers.huggingface import HuggingFaceTokenizer

_DIGIT = r"0-9\uff10-\uff19"
_BLANK = r"\t-\r "
_HAN = r"\u3400-\u9fff\uf900-\ufaff"
_SYMBOL = (
    r"\x00-\x08\x0e-\x1f!-/:-@\[-`{-\u00bf\u2000-\u2bff\u3000-\u303f\ue000-\uf8ff\ufe00-\ufe6f"
    r"\ufeff-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff65\uffe0-\x{10ffff}"
)
PIECE = (
    f" ?[{_DIGIT}]| ?[{_HAN}]{{1,64}}| ?[{_SYMBOL}]{{1,64}}| ?[^{_DIGIT}{_BLANK}{_HAN}{_SYMBOL}]{{1,64}}"
    f"|(?:(?! [^{_BLANK}])[{_BLANK}]){{1,64}}"
)
"""The pieces of csrc/data/pieces.h."""

_SURROGATES = range(0xD800, 0xE000)
_COVERED = (range(_SURROGATES.start), range(_SURROGATES.stop, 0x40000), range(0xE0000, 0xE0200))
"""All but the unassigned and the private planes. Each code point costs a few bytes of the file."""
_STAND_INS = 0xF0000
"""A byte or a surrogate is spelled as the private character this far above it."""
_PIECE_END, _FLAG, _UNCOVERED = "\U00100000", "\U00100001", "\U00100002"
_START, _END = "<|start|>", "<|end|>"


def save_for_transformers(tokenizer: BpeTokenizer, folder: Path) -> list[str]:
    """Write what `AutoTokenizer` reads. Returns what that cannot do."""
    definition = as_tokenizers(tokenizer).to_str()
    # Without this key, text that spells the start or the end token would yield it.
    config = {"split_special_tokens": True, "clean_up_tokenization_spaces": False}
    HuggingFaceTokenizer(definition, tokenizer.start_id, tokenizer.end_id, config=config).save_for_transformers(folder)
    return [
        "BPE dropout, and the decoding of bare bytes. tokenizer.json gives our ids, but decodes a character outside "
        "the vocabulary as U+FFFD. The whole tokenizer is in tokenizers/text"
    ]


def as_tokenizers(tokenizer: BpeTokenizer) -> Tokenizer:
    """It raises an error on a character outside `_COVERED`, and otherwise gives the ids of `tokenizer`."""
    spellings, merges = [chr(_STAND_INS + byte) for byte in range(BYTES)] + [_START, _END], []
    for left, right in tokenizer.merges:
        if left < BYTES:
            spellings.append(_spell_unit(left * BYTES + right))
        else:
            merges.append((spellings[left], spellings[right]))
            spellings.append("".join(merges[-1]))
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    if len(vocabulary) < len(spellings):
        raise UserError("two of the tokenizer's ids stand for the same text, which tokenizer.json cannot express.")
    # An unknown token that is not in the vocabulary makes an error, where none would drop the character.
    result = Tokenizer(models.BPE(vocabulary, merges, unk_token="<a character of an unassigned or private plane>"))
    result.add_special_tokens([_START, _END])
    result.normalizer = normalizers.Sequence([normalizers.Replace(Regex(old), new) for old, new in _steps(vocabulary)])
    result.pre_tokenizer = pre_tokenizers.Split(_PIECE_END, "removed")
    result.post_processor = processors.TemplateProcessing(
        single=f"{_START} $A", pair=f"{_START} $A $B", special_tokens=[(_START, tokenizer.start_id)]
    )
    result.decoder = _decoder(spellings)
    return result


def _spell_unit(unit: int) -> str:
    return chr(unit + _STAND_INS * (unit in _SURROGATES))


def _steps(vocabulary: dict[str, int]) -> Iterator[tuple[str, str]]:
    """Replacements that mark the pieces' ends, and turn each character outside `vocabulary` into its stand-ins.

    A replacement cannot depend on what it matched. So there is one for each stand-in at each place, which inserts it
    behind all characters that need it there. They look for a flag first, which is far faster than for a class.
    """
    covered = list(itertools.chain(*_COVERED))
    rare = [point for point in covered if chr(point) not in vocabulary]
    needing = defaultdict(list)
    for point in rare:
        for from_the_end, stand_in in enumerate(reversed(_stand_ins(point, vocabulary))):
            needing[from_the_end, stand_in].append(point)
    yield f"[^{_class(covered)}]", _UNCOVERED
    yield rf"(?:{PIECE})\K", _PIECE_END
    yield rf"[{_class(rare)}]\K", _FLAG
    for (_, stand_in), points in sorted(needing.items()):
        yield rf"{_FLAG}(?<=[{_class(points)}]{_FLAG})\K", stand_in
    yield f"(?m:.){_FLAG}", ""


def _stand_ins(point: int, vocabulary: dict[str, int]) -> str:
    data = chr(point).encode("utf-16-be")
    spelled = ""
    for high, low in zip(data[::2], data[1::2], strict=True):
        unit = _spell_unit(high * BYTES + low)
        spelled += unit if unit in vocabulary else chr(_STAND_INS + high) + chr(_STAND_INS + low)
    return spelled


def _class(points: Iterable[int]) -> str:
    """The inside of a character class, from code points in order."""
    runs = ([point for _, point in run] for _, run in itertools.groupby(enumerate(points), lambda at: at[1] - at[0]))
    return "".join("-".join(map(_literal, sorted({run[0], run[-1]}))) for run in runs)


def _literal(point: int) -> str:
    return rf"\x{{{point:x}}}" if point < 0x80 else chr(point)


def _decoder(spellings: list[str]) -> decoders.Decoder:
    """Restores each pair of surrogates that some token holds. Other stand-ins show as U+FFFD."""
    pairs = sorted(set(re.findall("[\U000fd800-\U000fdbff][\U000fdc00-\U000fdfff]", " ".join(spellings))))
    units = (b"".join((ord(half) - _STAND_INS).to_bytes(2) for half in pair) for pair in pairs)
    restore = [decoders.Replace(pair, data.decode("utf-16-be")) for pair, data in zip(pairs, units, strict=True)]
    replace = decoders.Replace(Regex("[\U000f0000-\U000fffff]{1,2}"), "\N{REPLACEMENT CHARACTER}")
    return decoders.Sequence([decoders.Fuse(), *restore, replace])
