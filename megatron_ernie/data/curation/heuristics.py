"""Rules that find what is not language or code at all. None counts words, lines or stop words, or knows a language."""

import re

import numpy as np

from megatron_ernie.data.curation.letters import code_points, hash_runs, weights
from megatron_ernie.data.curation.settings import HeuristicSettings, MediaSizeSettings
from megatron_ernie.media.probe import Header

Flaw = tuple[str, str]
"""A reason, which the report counts, and its detail for one record."""

_GARBLED = re.compile("[\0-\x08\x0e-\x1f\x7f-\x9f\ufffd]")
_UNBROKEN = b"x" * 256
_AS_X_OR_SPACE = bytes(ord("x" if ord(" ") < code <= ord("~") else " ") for code in range(256))
_REPEATED_RUN = 30


def text_flaw(text: str, letters: np.ndarray, settings: HeuristicSettings, is_terse: bool) -> Flaw | None:
    """The first rule that `text` breaks. If it `is_terse`, as a caption or a chat is, it may be a label or a sum."""
    if settings.max_characters and len(text) > settings.max_characters:
        return "too long", f"{len(text):,} characters"
    if not is_terse and len(letters) < settings.min_letters:
        return "too short", f"{len(letters)} letters"
    if not text.strip():
        return None
    if (share := len(_GARBLED.findall(text)) / len(text)) > settings.max_garbled_share:
        return "garbled", f"{share:.0%} of its characters"
    if not is_terse and (share := _letter_share(code_points(text))) < settings.min_letter_share:
        return "mostly symbols", f"{share:.0%} letters and digits"
    if (share := _unbroken_share(text)) > settings.max_unbroken_share:
        return "unbroken", f"{share:.0%} in long runs without a space"
    if (share := _repeated_share(letters)) > settings.max_repeated_share:
        return "repetitive", f"{share:.0%} repeats"
    folded = text.casefold() if settings.blocked_phrases else ""
    return next((("blocked phrase", each) for each in settings.blocked_phrases if each.casefold() in folded), None)


def size_flaw(header: Header, settings: MediaSizeSettings) -> Flaw | None:
    if header.modality != "audio":
        (short, long), size = sorted((header.width, header.height)), f"{header.width}x{header.height}"
        if short < settings.min_side:
            return "too small", size
        if settings.max_side and long > settings.max_side:
            return "too large", size
        if long > short * settings.max_aspect_ratio:
            return "too narrow", size
    if header.modality != "image":
        if header.seconds < settings.min_seconds:
            return "too short", f"{header.seconds:.2f} seconds"
        if settings.max_seconds and header.seconds > settings.max_seconds:
            return "too long", f"{header.seconds:.2f} seconds"
    return None


def _letter_share(codes: np.ndarray) -> float:
    is_letter = weights().take(codes) > 0
    # A row of one symbol counts once, for the sake of tables and of the rules in comments.
    is_symbol = ~is_letter & (codes > ord(" ")) & np.append(True, codes[1:] != codes[:-1])
    return int(np.count_nonzero(is_letter)) / max(1, int(np.count_nonzero(is_letter | is_symbol)))


def _unbroken_share(text: str) -> float:
    runs = text.encode().translate(_AS_X_OR_SPACE)
    return sum(len(run) for run in runs.split() if _UNBROKEN in run) / len(text) if _UNBROKEN in runs else 0


def _repeated_share(letters: np.ndarray) -> float:
    blocks = map(np.sort, hash_runs(letters, _REPEATED_RUN))
    return sum(np.count_nonzero(block[1:] == block[:-1]) for block in blocks) / max(1, len(letters))
