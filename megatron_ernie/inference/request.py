"""What the engine is asked, and what it answers. This module imports no torch."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path
from megatron_ernie.media.file import MediaFile, modality_of
from megatron_ernie.sequence.shapes import MODALITIES, TIME_STRIDE, Grid, Modality

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from megatron_ernie.tokenizers.chat import Turn

File = str | Path | MediaFile
FinishReason = Literal["end", "stop", "max_tokens", "max_length"]

USUAL_SUFFIXES: dict[Modality, str] = {"text": ".txt", "image": ".png", "video": ".mp4", "audio": ".wav"}
LONGEST_SIDE = 4096
MOST_GUIDANCE = 100
_SIZE = re.compile(r"([1-9]\d{0,8})([x:])([1-9]\d{0,8})")
_ONLY_FOR: dict[str, tuple[Modality, ...]] = {
    **dict.fromkeys(("stop", "speculate", "experts"), ("text",)),
    **dict.fromkeys(("size", "refiner"), ("image", "video")),
    "frames": ("video",),
    "voice": ("audio",),
}


@dataclass(frozen=True)
class Limits:
    """They bound a replica's memory, and change no result."""

    max_batch: int = 256
    """Requests that run at once."""
    prefill_rows: int = 2048
    """Rows of prompts and scales that one step reads. It goes beyond only to finish rows that see each other."""
    cache_tokens: int | None = None
    """Positions in the KV cache. By default, what `max_batch` requests can fill, or what fits."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and value < 1:
                raise UserError(f"{name} is {value}. Give at least 1.")


@dataclass(frozen=True)
class Request:
    """A prompt and how to continue it. The result depends on these and on the model, never on other requests."""

    prompt: str | Sequence[int] = ""
    """Text, or token ids, to which nothing is added."""
    _: KW_ONLY
    inputs: File | Iterable[File] = ()
    """Images, videos and sounds, which the model reads before the prompt."""
    messages: Sequence[Mapping[str, Any]] | None = None
    """In place of the prompt and the inputs: a conversation as in a chat file, which the assistant continues."""
    tools: Sequence[Mapping[str, Any]] | None = None
    """With `messages`: the tools on offer, as in a chat file."""
    to: Modality = "text"
    max_tokens: int = 128
    """The most tokens of text, or frames of sound at 12.5 a second."""
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    """Sample among the fewest likeliest tokens that together have this probability."""
    seed: int = 0
    stop: str | Sequence[str] = ()
    """Strings that end the text, and are left out of it."""
    speculate: bool = False
    """Let the MTP head draft a token ahead. This changes the speed, not the tokens."""
    experts: bool = False
    """Report the experts that each position chose."""
    guidance: float = 3.0
    """How far a picture's logits go from those without the prompt (0) to those with it (1), and beyond."""
    size: str | None = None
    """A picture's aspect ratio, as "16:9", or the pixels that it is resized to, as "640x360". By default, square."""
    frames: int | None = None
    """Of a video: 1 + 4n. By default, as many as the vision tokenizer's longest clip, or as fit."""
    refiner: str | Path | None = None
    """The folder of a refiner that enlarges the picture, or a run folder that holds one."""
    voice: File | None = None
    """A recording of the speaker."""

    def __post_init__(self) -> None:
        if not isinstance(self.max_tokens, Integral) or self.max_tokens < 1:
            raise UserError(f"max_tokens is {self.max_tokens}. Give a whole number of at least 1.")
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"temperature is {self.temperature}. Give a positive number, or 0 for the likeliest token.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p is {self.top_p}. Give a number above 0 and at most 1.")
        if not isinstance(self.seed, Integral):
            raise UserError(f"seed is {self.seed}. Give a whole number.")
        if "" in self.stop_strings:
            raise UserError("a stop string is empty, and would end the text before it begins. Remove it.")
        self._check_media()
        if self.turns() and (len(self.prompt) or self.input_files):
            raise UserError("messages take the place of the prompt and the inputs. Put those in a turn's content.")

    def turns(self) -> "list[Turn]":
        """Those of `messages`, whose media are `MediaFile`s."""
        if self.messages is None and not self.tools:
            return []
        from megatron_ernie.data.reading.chats import turns_in

        try:
            chat = {"messages": self.messages, "tools": self.tools}
            chat = json.loads(json.dumps(chat, default=os.fspath, ensure_ascii=False).encode())
        except (TypeError, ValueError) as error:
            raise UserError(f"messages may hold only lists, dicts, texts and paths ({error}).") from error
        turns = turns_in(chat, "the request", lambda path, _: media_file(path))
        if any(role == "assistant" and not all(isinstance(part, str) for part in parts) for role, parts in turns):
            raise UserError("a request cannot hold media in a turn of the assistant. Show them in a user's turn.")
        if turns[-1].role == "assistant":
            raise UserError("the messages end with a turn of the assistant. End with the turn that it should answer.")
        return turns

    def _check_media(self) -> None:
        if isinstance(self.inputs, Iterable) and not isinstance(self.inputs, str):
            object.__setattr__(self, "inputs", tuple(self.inputs))  # An iterator could be read only once.
        if self.to not in MODALITIES:
            raise UserError(f"to is {self.to}. Give one of {', '.join(MODALITIES)}.")
        for name, modalities in _ONLY_FOR.items():
            if getattr(self, name) and self.to not in modalities:
                raise UserError(f"{name} is only for {' or '.join(modalities)}. Remove it, or change to={self.to}.")
        if not 0 <= self.guidance <= MOST_GUIDANCE:
            raise UserError(f"guidance is {self.guidance}. Give a number from 0 to {MOST_GUIDANCE}. 1 turns it off.")
        if self.size is not None and not _SIZE.fullmatch(str(self.size)):
            raise UserError(f"size is {self.size}. Give pixels, such as 640x360, or an aspect ratio, such as 16:9.")
        if self.pixel_size and max(self.pixel_size) > LONGEST_SIDE:
            raise UserError(f"size is {self.size}. Give at most {LONGEST_SIDE} pixels a side.")
        frames = 1 if self.frames is None else self.frames
        if not isinstance(frames, Integral) or frames < 1 or frames % TIME_STRIDE != 1:
            raise UserError(f"frames is {frames}. A clip has 1 + 4n, such as 5, 9, 13 or 17.")

    @property
    def input_files(self) -> list[MediaFile]:
        files = self.inputs if isinstance(self.inputs, tuple) else () if self.inputs is None else (self.inputs,)
        return [media_file(file) for file in files]

    @property
    def proportions(self) -> Grid:
        width, height = re.split("[x:]", self.size or "1:1")
        return int(height), int(width)

    @property
    def pixel_size(self) -> tuple[int, int] | None:
        """Width and height, if `size` gives pixels."""
        return self.proportions[::-1] if self.size and "x" in self.size else None

    @property
    def stop_strings(self) -> Sequence[str]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop or ()


@dataclass(frozen=True)
class Generation:
    """The answer to one request. The fields of other modalities than its own are empty."""

    modality: Modality
    finish_reason: FinishReason
    """Its own end, a stop string, the request's limit, or the model's."""
    prompt_ids: list[int]
    _: KW_ONLY
    notes: tuple[str, ...] = ()
    """What the user should know, such as that only the beginning of a video was read."""
    text: str = ""
    """Without the prompt, the end token or the stop string."""
    token_ids: list[int] = field(default_factory=list)
    """Every sampled token, the last included."""
    log_probs: list[float] = field(default_factory=list)
    """Of each of `token_ids` at the request's temperature (at 1, if that is 0), before top-p."""
    experts: "Tensor | None" = None
    """If asked for, int32 [positions, MoE layers, k] for the inputs, the prompt and `token_ids` but the last."""
    drafted: int = 0
    """How many drafts were checked."""
    accepted: int = 0
    """How many of them were right."""
    pixels: "np.ndarray | None" = None
    """uint8 [frames, height, width, 3]. An image has one frame."""
    bits: "np.ndarray | None" = None
    """bool [latent frames, the positions of each scale in turn, bits]: what the pixels were decoded from."""
    fps: float | None = None
    sound: "np.ndarray | None" = None
    """fp32 [samples] at 16 kHz."""
    codes: "np.ndarray | None" = None
    """int64 [frames, levels]: what the sound was decoded from."""

    def save(self, path: str | Path) -> None:
        """Write text in UTF-8, and media in the format that the name's suffix stands for."""
        from megatron_ernie.media import write

        check_name(path, self.modality)
        if self.sound is not None:
            write.save_sound(path, self.sound)
        elif self.pixels is not None and self.fps:
            write.save_video(path, self.pixels, self.fps)
        elif self.pixels is not None:
            write.save_image(path, self.pixels)
        else:
            try:
                Path(path).write_bytes(self.text.encode())
            except OSError as error:
                raise UserError(f"cannot write {path} ({error.strerror}). Name another file.") from error


def check_name(path: str | Path, modality: Modality) -> None:
    """Refuse a file name that would misstate what is saved under it."""
    if modality != "text":
        from megatron_ernie.media.write import check_suffix

        check_suffix(path, modality)
    elif named := modality_of(path):
        raise UserError(f"cannot save text as {path}. Give another name, or generate {named} with --to {named}.")


def media_file(file: object) -> MediaFile:
    if not isinstance(file, File):
        raise UserError(f"a {type(file).__name__} is no file of media. Give its path.")
    return file if isinstance(file, MediaFile) else MediaFile(user_path(file))
