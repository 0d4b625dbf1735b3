"""The sources of a run, and the share of the positions that each of their classes gets."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from megatron_ernie.data.indexing.media import CHAT, INTERLEAVED, MediaShard
from megatron_ernie.data.indexing.shard import Shard
from megatron_ernie.data.settings import Direction, SourceSettings
from megatron_ernie.data.streaming.classes import MediaClass, Selection
from megatron_ernie.errors import UserError
from megatron_ernie.sequence.shapes import MODALITIES

Weights = Mapping[str, float]
"""A stage's mixture, by the names or paths of the entries of `data.train`, or else by `CLASSES`."""

MEDIA = MODALITIES[1:]
CLASSES = ("text", *(f"{each}>text" for each in MEDIA), *(f"text>{each}" for each in MEDIA), "interleaved", "chat")
"""By what the model reads and what it generates."""


class Source(NamedTuple):
    """An entry of `data.train`, or the text of all entries where they have neither weights nor names."""

    number: int
    """Its seeds follow from this."""
    path: str
    name: str | None
    weight: Fraction | None
    variants: list[list[Shard]]
    """Its text, once for each dropout variant."""
    selections: Sequence[Selection] = ()


class Ingredient(NamedTuple):
    """One class of one source."""

    source: Source
    media: MediaClass | None
    """None for text."""
    documents: int
    positions: int
    """In one epoch."""
    share: Fraction = Fraction()

    @property
    def name(self) -> str:
        return self.media.name if self.media else "text"

    @property
    def key(self) -> tuple[int, str]:
        """The same in every stage."""
        return self.source.number, self.name

    @property
    def label(self) -> str:
        return f"{self.name} of {self.source.name or self.source.path}"


def select(
    shards: Sequence[MediaShard], direction: Direction, draws: tuple[int, int], valid: bool = False
) -> list[Selection]:
    """The classes of a source. In training, the parts of an interleaved document may go either way."""
    selections = []
    for group in sorted({group for shard in shards for group in shard.groups}):
        is_split = direction == "both" and (valid or group != INTERLEAVED)
        directions: Sequence[Direction] = ("read", "generate") if is_split else (direction,)
        directions = ("both",) if group == CHAT else directions  # The roles decide.
        own = tuple(shard for shard in shards if group in shard.groups)
        selections += [Selection(own, group, each, draws) for each in directions]
    return selections


def ingredients_of(source: Source, classes: Sequence[MediaClass]) -> list[Ingredient]:
    text = source.variants[0] if source.variants else []
    documents, positions = sum(shard.documents for shard in text), sum(shard.positions for shard in text)
    media = [Ingredient(source, each, max(each.counts), each.positions) for each in classes if each.records]
    return [Ingredient(source, None, documents, positions), *media] if positions else media


def names_classes(weights: Weights, entries: Sequence[SourceSettings]) -> bool:
    """Where the keys could be either, as with a folder that is called text, they name entries."""
    names = {key for entry in entries for key in (entry.name, entry.path)}
    return weights.keys() <= set(CLASSES) and not weights.keys() <= names


def mix(sources: Sequence[tuple[Source, list[Ingredient]]], weights: Weights | None = None) -> list[Ingredient]:
    """The classes of the sources that are on. A source's weight is divided among its classes by their sizes."""
    # A class of which nothing fits counts too, so that it is refused rather than passed over.
    sizes = [sum(max(each.positions, 1) for each in ingredients) for _, ingredients in sources]
    own = [source.weight or Fraction(size) for (source, _), size in zip(sources, sizes, strict=True)]
    chosen = own if weights is None else _staged([source for source, _ in sources], own, weights)
    mixed = []
    for (source, ingredients), weight, size in zip(sources, chosen, sizes, strict=True):
        if not ingredients and (weight or not any(chosen)):
            raise UserError(
                f"data.train: {source.name or source.path} has nothing to train on. Its direction is read, and none of "
                "its media has a caption. Add captions, or change the direction."
            )
        if weight:
            share = weight / sum(chosen) / size
            mixed += [each._replace(share=share * max(each.positions, 1)) for each in ingredients]
    return mixed


def weigh_classes(mixed: Sequence[Ingredient], weights: Weights) -> list[Ingredient]:
    """A class that the data lacks is passed over, so that one mixture serves any folder."""
    classes = [each.name.partition(" ")[0] for each in mixed]
    if unlisted := next((name for name in classes if name not in weights), None):
        raise UserError(f"the data has the class {unlisted}, and the mixture no weight for it. Give one, or 0.")
    own = dict.fromkeys(classes, Fraction())
    for each, name in zip(mixed, classes, strict=True):
        own[name] += each.share
    if not (total := sum(Fraction(str(weights[name])) for name in own)):
        raise UserError(f"the mixture gives 0 to all that the data has: {', '.join(own)}. Raise one of them.")
    factors = {name: Fraction(str(weights[name])) / total / share for name, share in own.items()}
    scaled = (each._replace(share=each.share * factors[name]) for each, name in zip(mixed, classes, strict=True))
    return [each for each in scaled if each.share]


def _staged(sources: Sequence[Source], own: Sequence[Fraction], weights: Weights) -> list[Fraction]:
    """A path that several entries have is divided among them as their own weights say."""
    staged = [Fraction()] * len(sources)
    for key, weight in sorted(weights.items(), key=lambda item: item[0] in CLASSES):
        numbers = [number for number, source in enumerate(sources) if source.name == key]
        numbers = numbers or [number for number, source in enumerate(sources) if Path(source.path) == Path(key)]
        if not numbers:
            known = ", ".join(dict.fromkeys(source.name or source.path for source in sources))
            raise UserError(
                f"a mixture names {key}, which is no entry of data.train. Name only entries ({known}), or only "
                f"classes ({', '.join(CLASSES)})."
            )
        for number in numbers:
            staged[number] += Fraction(str(weight)) * (own[number] or 1) / sum(own[each] or 1 for each in numbers)
    if min(staged) < 0 or not any(staged):
        raise UserError(f"a stage has the weights {dict(weights)}. One must be above 0, and none below.")
    return staged
