"""Giving a run its tokenizers: those of the model that it starts from, those named, or ones trained now."""

import logging
from dataclasses import dataclass, replace

from megatron_ernie.checkpoint.manifest import TOKENIZER, TOKENIZERS
from megatron_ernie.checkpoint.stored import StoredModel
from megatron_ernie.data.corpus import Corpus
from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path
from megatron_ernie.media.file import Header, MediaFile
from megatron_ernie.sequence.shapes import MediaKind, Modality
from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.tokenizers.bundle import MEDIA_TOKENIZERS, MediaTokenizer, Tokenizers, open_tokenizers
from megatron_ernie.tokenizers.settings import TextTokenizerSettings
from megatron_ernie.tokenizers.text import TextTokenizer, load_text_tokenizer, train_text_tokenizer
from megatron_ernie.training.fitting.job import Job
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.launch import origin
from megatron_ernie.training.settings import Config, Sections
from megatron_ernie.training.step.elastic import check_elastic

log = logging.getLogger(__name__)

MODALITIES: dict[MediaKind, tuple[Modality, ...]] = {"vision": ("image", "video"), "audio": ("audio",)}


@dataclass(frozen=True)
class Provision:
    """All ranks call each method. Afterwards the run folder holds that tokenizer, if the run has one."""

    config: Sections
    folder: RunFolder
    corpus: Corpus
    source: StoredModel | None
    job: Job

    def everything(self) -> Tokenizers:
        self.text()
        for kind in MEDIA_TOKENIZERS:
            self.media(kind)
        with self.job.world.together():
            if not self.folder.tokenizer("text").is_dir():
                raise UserError(
                    f"this node cannot see {self.folder.path}. run.dir must be on storage that all nodes share."
                )
            kept = open_tokenizers(self.folder.path / TOKENIZERS)
            if self.job.world.leads and self.source and self.folder.saved_step:
                self._check_unchanged(kept, self.source)
            return kept

    def text(self) -> None:
        with self.job.world.together():
            if self.job.world.leads and not self._is_settled("text"):
                self._keep("text", self._text())

    def media(self, kind: MediaKind) -> None:
        world, tokenizer = self.job.world, None
        with world.together():
            settled, needed = world.leads and self._is_settled(kind), self.has_data_for(kind)
            if world.leads and not settled:
                tokenizer = self.find(kind)
                if tokenizer or needed:
                    self._check_has_weights(kind)
                else:
                    self._check_nothing_is_lost(kind)
        if world.share(needed and not settled and tokenizer is None):
            tokenizer = self._train(kind)
        with world.together():
            if world.leads and not settled:
                self._keep(kind, tokenizer)

    def find(self, kind: MediaKind) -> MediaTokenizer | None:
        """One that needs no training."""
        path, source = getattr(self.config.tokenizers, kind).path, self.source
        inherited = source.tokenizers.media().get(kind) if source else None
        named = MEDIA_TOKENIZERS[kind].load(user_path(path)) if path else None
        if source and inherited and named and named.fingerprint() != inherited.fingerprint():
            raise UserError(f"tokenizers.{kind}={path} is not the tokenizer of {source.folder}. Remove the key.")
        if not (inherited or named) and (prepared := self.corpus.prepared_tokenizer(kind)):
            return MEDIA_TOKENIZERS[kind].load(prepared)
        return inherited or named

    def audio_levels(self) -> int:
        """Those of the codec that the run will have, known before any is trained. 0 if it will have none."""
        codec = AudioCodec.load(self.folder.tokenizer("audio")) if self._is_settled("audio") else self.find("audio")
        if isinstance(codec, AudioCodec):
            return codec.shape.levels
        return self.config.tokenizers.audio.levels * self.has_data_for("audio")

    def has_data_for(self, kind: MediaKind) -> bool:
        return not self.corpus.modalities.isdisjoint(MODALITIES[kind])

    def items(self, kind: MediaKind, valid: bool = False) -> list[tuple[MediaFile, Header]]:
        return [item for modality in MODALITIES[kind] for item in self.corpus.media(modality, valid)]

    def _is_settled(self, kind: str) -> bool:
        """Once a run has taken a step, its tokenizers never change."""
        return self.folder.started and self.folder.tokenizer(kind).is_dir()

    def _check_unchanged(self, kept: Tokenizers, checkpoint: StoredModel) -> None:
        """A tokenizer that the config names may be gone by now, since the run has a copy. It may not be another."""
        fingerprints = kept.fingerprints()
        for kind, trained_with in checkpoint.tokenizers.fingerprints().items():
            settings = getattr(self.config.tokenizers, kind)
            found = {self.folder.tokenizer(kind): fingerprints[kind]}
            if settings.path and (path := user_path(settings.path)).exists():
                found[path] = (
                    load_text_tokenizer(path, settings).fingerprint
                    if kind == "text"
                    else MEDIA_TOKENIZERS[kind].load(path).fingerprint()
                )
            if changed := next((place for place, each in found.items() if each != trained_with), None):
                raise UserError(
                    f"{changed} is no longer the {kind} tokenizer that the run in {self.folder.path} trained with. "
                    f"Move it away to go on with the copy in {checkpoint.folder}, or choose another run.dir."
                )

    def _check_has_weights(self, kind: MediaKind) -> None:
        checkpoint = origin.find_checkpoint(self.config, self.folder)
        if checkpoint and self.source and kind not in self.source.tokenizers.media():
            raise UserError(
                f"the checkpoint {checkpoint} has no weights for {kind}. To add them, name it in model.init_from, "
                "with a new run.dir and without run.resume_from."
            )

    def _check_nothing_is_lost(self, kind: MediaKind) -> None:
        """A run keeps no tokenizer that it has no use for."""
        if self._was_trained_here(kind):
            raise UserError(
                f"{self.folder.tokenizer(kind)} was trained here, and data.train has nothing for it. "
                "Choose another run.dir, or move that folder away."
            )

    def _was_trained_here(self, kind: MediaKind) -> bool:
        return self.folder.tokenizer(kind).is_dir() and self.folder.fitting(kind).is_dir()

    def _keep(self, kind: str, tokenizer: TextTokenizer | MediaTokenizer | None) -> None:
        """In place of what a launch left that ended before its first step."""
        self.folder.keep(self.folder.tokenizer(kind), tokenizer.save if tokenizer else None)

    def _text(self) -> TextTokenizer:
        settings, report = self.config.tokenizers.text, self.job.display.working
        if self.source:
            return _inherit_text(settings, self.source)
        if settings.path:
            return load_text_tokenizer(settings.path, settings)
        if prepared := self.corpus.prepared_tokenizer("text"):
            return load_text_tokenizer(prepared)
        if ids := self.corpus.needs_named_tokenizer:
            raise UserError(f"{ids} holds token ids. Name the tokenizer that made them in tokenizers.text.")
        texts = list(self.corpus.sample_texts(settings.sample_characters, self.config.run.seed, report))
        report("Training the tokenizer", 0)
        if not texts and any(map(self.has_data_for, MODALITIES)):
            texts = [" "]  # Media without captions need only the start token. This gives a tokenizer of bytes.
        return train_text_tokenizer(texts, settings)

    def _train(self, kind: MediaKind) -> MediaTokenizer:
        # Text alone needs neither Pillow nor av.
        from megatron_ernie.training.fitting.audio.train import train_audio
        from megatron_ernie.training.fitting.vision.train import train_vision

        as_it_is = f"To use the finished one as it is, set tokenizers.{kind}={self.folder.tokenizer(kind)}."
        advice = as_it_is if self._was_trained_here(kind) else "Or choose another run.dir."
        tokenizers, job = self.config.tokenizers, replace(self.job, folder=self.folder.fitting(kind), advice=advice)
        train, valid = self.items(kind), self.items(kind, valid=True)
        if kind == "vision":
            return train_vision(tokenizers.vision, train, valid, job)
        return train_audio(tokenizers.audio, train, valid, job)


def check_audio_levels(config: Config, levels: int) -> None:
    if levels > config.model.layers:
        raise UserError(
            f"each of the audio codec's {levels} levels needs a layer for its head, and "
            f"model.layers={config.model.layers}. Raise it, or lower tokenizers.audio.levels."
        )
    check_elastic(config.elastic, config.model.layers, levels)


def _inherit_text(settings: TextTokenizerSettings, source: StoredModel) -> TextTokenizer:
    tokenizer = source.tokenizer
    if settings.dropout is not None and settings.dropout != tokenizer.dropout:
        location = source.folder / TOKENIZER if (source.folder / TOKENIZER).is_dir() else source.folder
        tokenizer = load_text_tokenizer(location, TextTokenizerSettings(dropout=settings.dropout))
    if settings.path and load_text_tokenizer(settings.path, settings).fingerprint != tokenizer.fingerprint:
        raise UserError(f"tokenizers.text={settings.path} is not the tokenizer of {source.folder}. Remove the key.")
    if "vocab_size" in settings.model_fields_set and settings.vocab_size != tokenizer.vocab_size:
        log.warning("tokenizers.text.vocab_size has no effect: the tokenizer is that of %s.", source.folder)
    return tokenizer
