"""What a request gives the model to read: its files, encoded as training encodes them, and then its text."""

import operator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_ernie.checkpoint.stored import StoredModel
from megatron_ernie.data.streaming import compose
from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path
from megatron_ernie.inference.request import File, Request, media_file
from megatron_ernie.media.file import Header, MediaFile
from megatron_ernie.media.pixels import pixels_for
from megatron_ernie.media.probe import probe
from megatron_ernie.media.sound import count_samples, read_sound
from megatron_ernie.model.refiner import Refiner
from megatron_ernie.sequence.document import VOICE_FRAMES, Document, Heard, Piece, Seen
from megatron_ernie.sequence.shapes import HOP, SAMPLE_RATE, Modality, audio_frames
from megatron_ernie.tokenizers.chat import Turn, encode_question

LONGEST_TOKEN = 1024
"""More characters than any token has. It lets a huge text be refused without tokenizing it."""


class Prompt(NamedTuple):
    before: list[Seen | Heard | Piece]
    """Media, and in a conversation the text before each."""
    ids: list[int]
    notes: tuple[str, ...] = ()

    @property
    def length(self) -> int:
        return sum(part.length for part in self.before) + len(self.ids)

    @property
    def parts(self) -> Document:
        return [*self.before, _piece(self.ids)]

    def dropped(self, start_id: int) -> "Prompt":
        """Without its text, for guidance."""
        return Prompt([part for part in self.before if not isinstance(part, Piece)], [start_id])


class Reader:
    """Reads what requests name, and each file only once."""

    def __init__(self, stored: StoredModel) -> None:
        self.stored = stored
        self._input, self._voice = cache(self._read_input), cache(self._read_voice)
        self.refiner = cache(self._read_refiner)

    def prompt(self, request: Request) -> Prompt:
        """It fits in the model."""
        self._require(request.to, f"generate {request.to}")
        turns, limit = request.turns(), self.stored.max_length
        parts: list[Any]
        parts = _chat(turns, self.stored) if turns else [*request.input_files, _prompt_ids(request, self.stored)]
        *before, ids = parts
        prompt = Prompt([], ids)
        for each in before:
            part, notes = (_piece(each), ()) if isinstance(each, list) else self._input(each)
            prompt = Prompt([*prompt.before, part], ids, prompt.notes + notes)
            if prompt.length > limit and not isinstance(each, list):
                raise UserError(
                    f"with {each}, the inputs and the prompt take {prompt.length:,} positions, and the model's "
                    f"max_length is {limit:,}. Give fewer or shorter ones."
                )
        return prompt

    def voice(self, file: File) -> np.ndarray:
        """The codes of as much of it as a speaker embedding takes."""
        return self._voice(media_file(file))

    def _read_input(self, file: MediaFile) -> tuple[Seen | Heard, tuple[str, ...]]:
        """Its part, and what the user should know about it."""
        header, vision, codec = probe(file), self.stored.tokenizers.vision, self.stored.tokenizers.audio
        self._require(header.modality, f"read {file}")
        if codec and header.modality == "audio":
            if not sound_fits(header, self.stored.max_length):
                most = (self.stored.max_length - 1) * HOP / SAMPLE_RATE
                raise UserError(
                    f"{file} lasts {header.seconds:,.1f} seconds, and the model's max_length holds {most:,.1f}, less "
                    "the text. Cut it into shorter parts."
                )
            return Heard(codec.encode([read_sound(file, header)])[0]), ()
        assert vision
        shape = vision.shape
        pixels = pixels_for(file, header, shape)
        (encoded,) = vision.encode([pixels])
        note = f"Only the first {len(pixels) / shape.fps:.2f} of {header.seconds:,.2f} seconds of {file} were read."
        is_cut = round(header.seconds * shape.fps) > len(pixels)
        return compose.seen(encoded, shape, header.modality == "video"), (note,) * is_cut

    def _read_voice(self, file: MediaFile) -> np.ndarray:
        assert self.stored.tokenizers.audio
        return self.stored.tokenizers.audio.encode([read_sound(file, probe(file), most=VOICE_FRAMES * HOP)])[0]

    def _read_refiner(self, path: str | Path) -> Refiner:
        assert self.stored.tokenizers.vision
        return Refiner.load(user_path(path), self.stored.tokenizers.vision.device)

    def _require(self, modality: Modality, action: str) -> None:
        if modality not in (known := self.stored.settings.modalities):
            raise UserError(
                f"this model cannot {action}: it knows only {', '.join(known)}. Use one that was trained on {modality}."
            )


def sound_fits(header: Header, max_length: int) -> bool:
    """With the start token that follows it."""
    return audio_frames(count_samples(header)) < max_length


def _piece(ids: list[int]) -> Piece:
    return Piece(np.array(ids), len(ids), trained=False)


def _chat(turns: list[Turn], stored: StoredModel) -> list[Any]:
    """Lists of ids and the files between them. Ids come last."""
    limit = f"the model's max_length is {stored.max_length:,} tokens. Shorten them."
    characters = sum(len(part) for turn in turns for part in turn.parts if isinstance(part, str))
    if characters > LONGEST_TOKEN * stored.max_length:
        raise UserError(f"the messages have {characters:,} characters, and {limit}")
    parts = encode_question(stored.tokenizer, turns)
    if (tokens := sum(len(part) for part in parts if isinstance(part, list))) > stored.max_length:
        raise UserError(f"the messages have {tokens:,} tokens, and {limit}")
    return parts if parts and isinstance(parts[-1], list) else [*parts, [stored.tokenizer.start_id]]


def _prompt_ids(request: Request, stored: StoredModel) -> list[int]:
    limit, tokenizer = f"the model's max_length is {stored.max_length:,} tokens. Shorten it.", stored.tokenizer
    if isinstance(request.prompt, str):
        if len(request.prompt) > LONGEST_TOKEN * stored.max_length:
            raise UserError(f"the prompt has {len(request.prompt):,} characters, and {limit}")
        ids = tokenizer.encode_prompt(request.prompt)
        # A foreign tokenizer may add no start token, but media were only ever trained with one.
        if (request.inputs or request.to != "text") and ids[0] != tokenizer.start_id:
            ids = [tokenizer.start_id, *ids]
    else:
        try:
            ids = [operator.index(token) for token in request.prompt]
        except TypeError as error:
            raise UserError(
                "a prompt is one text or one list of token ids. For many, give Requests to generate_all."
            ) from error
    if not ids:
        raise UserError("the prompt has no token. Give at least one.")
    if len(ids) > stored.max_length:
        raise UserError(f"the prompt has {len(ids):,} tokens, and {limit}")
    if min(ids) < 0 or max(ids) >= tokenizer.vocab_size:
        raise UserError(f"the prompt has an id outside 0 to {tokenizer.vocab_size - 1}. Use model.tokenizer.")
    return ids
