"""Generating sound: a frame in each step. Its levels are sampled inside the model, by `CachedRows.choose_codes`."""

import numpy as np

from megatron_ernie.errors import UserError
from megatron_ernie.inference.lane import Lane
from megatron_ernie.inference.prompt import Reader
from megatron_ernie.inference.request import Generation, Request
from megatron_ernie.inference.stream import Stream
from megatron_ernie.sequence.document import NO_CODE, Spoken


class SpeechStream(Stream):
    def __init__(self, request: Request, reader: Reader) -> None:
        prompt, stored = reader.prompt(request), reader.stored
        assert stored.tokenizers.audio
        self.codec = stored.tokenizers.audio
        self.most = min(request.max_tokens, stored.max_length - prompt.length)
        """Frames. The last is sampled, but never read."""
        if not self.most:
            raise UserError(f"the prompt fills the model's max_length of {stored.max_length:,}. Shorten it.")
        codes = np.broadcast_to(np.int64(0), (self.most - 1, self.codec.shape.levels))
        blank = Spoken(codes, reader.voice(request.voice) if request.voice else None)
        super().__init__(request, prompt, [Lane([*prompt.parts, blank], prompt.length + 1, prompt.length + self.most)])
        self.frames: list[np.ndarray] = []

    def advance(self, codes: np.ndarray) -> None:
        """Take in the next frame's `codes` [levels]."""
        if codes[0] == NO_CODE:
            self.finish_reason = "end"
            return
        self.frames.append(codes)
        if len(self.frames) < self.most:
            self.lane.extend("heard", "codes", codes[None])
        else:
            self.finish_reason = "max_tokens" if self.most == self.request.max_tokens else "max_length"

    def result(self) -> Generation:
        assert self.finish_reason is not None
        codes, prompt = np.stack(self.frames), self.prompt
        sound = self.codec.decode(codes)
        return Generation("audio", self.finish_reason, prompt.ids, notes=prompt.notes, sound=sound, codes=codes)
