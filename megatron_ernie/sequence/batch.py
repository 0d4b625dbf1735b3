"""The packed batch: all that the model knows about its input."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

VISION_INPUTS = ("patches", "inputs")


class Tally(NamedTuple):
    """Of the media records and chats that were drawn for a batch."""

    records: int
    damaged: int
    """Those that could not be decoded, and left padding in their place."""


@dataclass(frozen=True)
class Media:
    """Inputs and targets that only some rows have."""

    rows: Tensor
    """int64 [count], ascending, over all sequences end to end. It stays on the host, so selecting needs no sync."""
    values: dict[str, Tensor]
    """Each [count, ...]."""

    def between(self, start: int, stop: int) -> "Media":
        """Views of the rows [start, stop), numbered from `start`."""
        span = slice(*torch.searchsorted(self.rows, torch.tensor([start, stop])).tolist())
        return Media(self.rows[span] - start, {name: value[span] for name, value in self.values.items()})

    def moved(self, rows: Tensor) -> "Media":
        """With the new numbers `rows` [count], and without the rows whose new number is negative."""
        kept = (rows >= 0).nonzero().squeeze(1)
        if len(kept) == len(rows):
            return Media(rows, self.values)
        return Media(rows[kept], {name: value[to_device(kept, value.device)] for name, value in self.values.items()})


@dataclass(frozen=True)
class Batch:
    """Packed sequences. Each field is per position and already shifted, so any subset of rows stands alone."""

    tokens: Tensor
    """int64 [batch, length]: the input ids. They are 0 where `media` gives the input."""
    positions: Tensor
    """fp32 [batch, length, 3]: (t, h, w) for Uni-RoPE, restarting in each document."""
    intervals: Tensor
    """int32 [batch, length, R, 2]: the rows [start, end) of the whole sequence that see each position."""
    targets: Tensor
    """int64 [batch, length, 1 + depth]: the next tokens. MTP depth m reads column m - 1 and predicts column m."""
    weights: Tensor
    """fp32 [batch, length, 1 + depth]: each target's weight in the loss. Where it is 0, the target is any valid id."""
    real: Tensor
    """bool [batch, length]: false on padding, which sees nothing, is seen by nothing and goes to no expert."""
    experts: Tensor | None = None
    """int32 [batch, length, MoE layers, k]: the experts to use in place of the routers' choices."""
    media: Mapping[str, Media] = field(default_factory=dict)
    """By the kinds that the parts in `document.py` name. A kind that no row has is absent."""
    tally: Tally | None = None
    """None from a stream of plain text. A part of a batch keeps that of the whole."""

    def split(self, sequences: int) -> list[Self]:
        """Views of that many sequences each. The last may have fewer."""
        return [self._between(start, start + sequences) for start in range(0, len(self.tokens), sequences)]

    def join(self, multiple: int = 1) -> Self:
        """One sequence: all of these end to end, then padding up to a multiple of `multiple` rows."""
        count, length = self.tokens.shape
        starts = torch.arange(0, count * length, length, dtype=torch.int32, device=self.tokens.device)
        joined = replace(self, intervals=self.intervals + starts.view(-1, 1, 1, 1))
        joined = joined._map(lambda value: value.flatten(0, 1)[None])
        if padding := -count * length % multiple:
            return joined._map(lambda value: torch.cat([value, value.new_zeros(1, padding, *value.shape[2:])], dim=1))
        return joined

    def padded(self, sequences: int) -> Self:
        """With sequences of padding, up to that many in all."""
        if padding := sequences - len(self.tokens):
            return self._map(lambda value: torch.cat([value, value.new_zeros(padding, *value.shape[1:])]))
        return self

    def take(self, rows: Tensor | slice) -> Self:
        """The given rows of every sequence: a slice, or ascending numbers on the host."""
        return self._select(lambda value: value[:, rows])

    def without_inputs(self) -> Self:
        """Without the bulky vision inputs, which only the embedding reads."""
        media = {
            kind: Media(each.rows, {name: value for name, value in each.values.items() if name not in VISION_INPUTS})
            for kind, each in self.media.items()
        }
        return replace(self, media=media)

    def to(self, device: torch.device) -> Self:
        media = {
            kind: Media(each.rows, {name: to_device(value, device) for name, value in each.values.items()})
            for kind, each in self.media.items()
        }
        return replace(self._map(lambda value: to_device(value, device)), media=media)

    def tensors(self) -> dict[str, Tensor]:
        """Everything, by names that `from_tensors` reads."""
        media = {
            f"{kind}:{name}": value
            for kind, each in self.media.items()
            for name, value in {"rows": each.rows, **each.values}.items()
        }
        return self._per_position() | media | ({"tally": torch.tensor(self.tally)} if self.tally else {})

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        kinds: dict[str, dict[str, Tensor]] = {"": {}}
        for key, value in tensors.items():
            kind, _, name = key.rpartition(":")
            kinds.setdefault(kind, {})[name] = value
        fields = kinds.pop("")
        tally = Tally(*fields.pop("tally").tolist()) if "tally" in fields else None
        media = {kind: Media(values.pop("rows").cpu(), values) for kind, values in kinds.items()}
        return cls(**fields, media=media, tally=tally)

    def _per_position(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(value) for name, value in self._per_position().items()}
        return replace(self, **changed)

    def _between(self, start: int, stop: int) -> Self:
        length = self.tokens.shape[1]
        media = {kind: each.between(start * length, stop * length) for kind, each in self.media.items()}
        return self._map(lambda value: value[start:stop])._with_media(media)

    def _with_media(self, media: Mapping[str, Media]) -> Self:
        return replace(self, media={kind: each for kind, each in media.items() if len(each.rows)})

    def _select(self, select: Callable[[Tensor], Tensor]) -> Self:
        if not self.media:
            return self._map(select)
        kept = select(torch.arange(self.tokens.numel()).view(self.tokens.shape)).flatten()
        numbers = torch.full((self.tokens.numel(),), -1).index_copy_(0, kept, torch.arange(len(kept)))
        media = {kind: each.moved(numbers[each.rows]) for kind, each in self.media.items()}
        return self._map(select)._with_media(media)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Without making the host wait for a GPU."""
    return tensor.to(device, non_blocking=device.type == "cuda")
