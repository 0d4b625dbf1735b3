"""The config of `ernie data prepare`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from megatron_ernie.data.settings import DataSettings
from megatron_ernie.files import user_path
from megatron_ernie.settings import Settings, UserPath, as_list
from megatron_ernie.tokenizers.settings import TokenizerSettings

Share = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1)]
RunLength = Annotated[int, Field(ge=6, le=1024)]


class Step(Settings):
    """A step that runs unless it is turned off. A bare true or false stands for `enabled`."""

    enabled: bool = True
    """Whether the step runs."""

    @model_validator(mode="before")
    @classmethod
    def _read_bare_switch(cls, value: Any) -> Any:
        return {"enabled": value} if isinstance(value, str | bool) else value


class HeuristicSettings(Step):
    min_letters: NonNegativeInt = 6
    """The fewest letters and digits of a text without media. A Chinese character counts as three."""
    max_characters: PositiveInt | None = None
    """The most characters of a text."""
    min_letter_share: Share = 0.2
    """The least share of letters and digits among the characters that are not blank. A row of one symbol is one."""
    max_garbled_share: Share = 0.05
    """The greatest share of control characters and of U+FFFD, which a wrong decoding leaves."""
    max_unbroken_share: Share = 0.7
    """The greatest share in runs of 256 or more ASCII characters without a space, such as Base64."""
    max_repeated_share: Share = 0.8
    """The greatest share that repeats an earlier run of 30 letters in the same text."""
    blocked_phrases: tuple[Name, ...] = ()
    """Texts that hold any of these, in any case, are removed."""


class MediaSizeSettings(Step):
    min_side: PositiveInt = 16
    """The fewest pixels along the shorter side of a picture or video."""
    max_side: PositiveInt | None = None
    """The most pixels along the longer side."""
    max_aspect_ratio: Annotated[float, Field(ge=1)] = 10.0
    """The most times that the longer side may hold the shorter."""
    min_seconds: Annotated[float, Field(ge=0)] = 0.1
    """The least length of a video or sound."""
    max_seconds: PositiveFloat | None = None
    """The greatest length."""


class DecontaminationSettings(Settings):
    benchmarks: tuple[Name, ...] = ()
    """Files, folders or globs of texts or tasks that must not be trained on."""
    overlap: RunLength = 50
    """A text that shares this many letters in a row with one is removed: about 12 words, or 17 Chinese characters."""
    shortest: RunLength = 30
    """A question or text that is shorter than `overlap` is looked for whole, if it has this many letters."""

    _as_lists = field_validator("benchmarks", mode="before")(as_list)


class DuplicateSettings(Step):
    near: bool = True
    """Whether texts that are nearly the same count as copies."""
    similarity: Annotated[float, Field(ge=0.4, le=1)] = 0.5
    """Two texts are nearly the same from this Jaccard similarity of their shingles."""
    shingle: RunLength = 15
    """The letters in a shingle: three or four words, or five Chinese characters."""
    perceptual: bool = True
    """Whether a picture that was resized or encoded again counts as a copy."""
    by_caption: bool = False
    """Whether the same media with another caption is kept."""


class ClassifierSettings(Settings):
    model: Name | None = None
    """A Hugging Face text classifier, by hub name or folder. Unset, none runs."""
    label: Name | None = None
    """The label whose score decides. A model with one output needs none, and its score is that output."""
    remove: Literal["below", "above"] | None = None
    """`below` for a wanted label (quality), by the mean of a text's windows; `above` for an unwanted one (harm), by
    its worst window."""
    threshold: float = 0.5
    """Texts whose score is below or above this are removed."""
    window: Annotated[int, Field(ge=16)] = 512
    """The most tokens that the model reads at once, if it can take as many."""
    batch: PositiveInt = 32
    """Windows in one call of the model."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model and not self.remove:
            raise ValueError(
                "prepare.classifier.remove is not set. Give `below` if the label is wanted, or `above` if it is not."
            )
        if self.label and not self.model:
            raise ValueError(
                "prepare.classifier.label is set, but no classifier. Name one in prepare.classifier.model."
            )
        return self


class PrepareSettings(Settings):
    out: UserPath
    """A new or empty folder for the result. Under torchrun, all nodes must share it."""
    seed: NonNegativeInt = 0
    """Chooses the text that a new tokenizer is trained on, as `run.seed` does."""
    workers: PositiveInt | None = None
    """Processes for each rank. Unset, a node's ranks share out its cores. The result does not depend on it."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the classifier and the media tokenizers run."""
    chunk_bytes: PositiveInt | None = None
    """The input that a worker takes at a time. Unset, about a 256th of all, from 4 MiB to 1 GiB."""
    check_disk: bool = True
    """Whether to refuse if the estimate, which counts on nothing being removed, exceeds the free space."""
    heuristics: HeuristicSettings = HeuristicSettings()
    media_size: MediaSizeSettings = MediaSizeSettings()
    decontamination: DecontaminationSettings = DecontaminationSettings()
    duplicates: DuplicateSettings = DuplicateSettings()
    classifier: ClassifierSettings = ClassifierSettings()


class PrepareConfig(Settings):
    data: DataSettings
    tokenizers: TokenizerSettings = TokenizerSettings()
    prepare: PrepareSettings

    @field_validator("tokenizers", mode="before")
    @classmethod
    def _read_bare_folder(cls, value: Any) -> Any:
        """One folder names all the tokenizers that it holds."""
        if not isinstance(value, str):
            return value
        return {kind: value for kind in TokenizerSettings.model_fields if kind == "text" or folder_of(value, kind)}


def folder_of(path: str, kind: str) -> Path | None:
    """Where a run, a prepared folder or a folder of tokenizers keeps the one of that kind, if `path` is such."""
    folders = (user_path(path) / within / kind for within in ("tokenizers", ""))
    return next((folder for folder in folders if os.path.isdir(folder)), None)  # noqa: PTH112 (never raises)
