"""python -m benchmarks.quality.speech MODEL_OR_CODEC --train FILE --valid FILE [--out DIR]

How well a codec keeps spoken words, and how well a model transcribes and speaks them. The files hold short English
clips of a few words, each with its text and its speaker.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import torch

import megatron_ernie
from benchmarks.quality.classifier import Classifier, squared_distances
from benchmarks.quality.listening import Transcriber, code_features, pitch, plain, spectra, word_features
from megatron_ernie.data.draws import draw
from megatron_ernie.data.reading.records import read_records
from megatron_ernie.errors import UserError
from megatron_ernie.inference.request import Request
from megatron_ernie.media.file import MediaFile
from megatron_ernie.media.probe import probe
from megatron_ernie.media.sound import read_sound
from megatron_ernie.media.write import save_sound
from megatron_ernie.sequence.shapes import HOP
from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.training.fitting.audio.discriminator import mel_error, resolve

TAKES = 10
"""Of each word, without a reference voice."""
MOST_SPEAKERS = 16
Figures = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Clip:
    sound: np.ndarray
    word: str
    speaker: str | None
    file: MediaFile | str = ""
    text: str = ""
    """The word as the data spells it."""
    codes: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """What the sound was decoded from."""


Asked = tuple[str, Clip | None, int]
"""A text to speak, the reference voice and the seed."""


def read_clips(path: Path, varied: bool = False) -> list[Clip]:
    clips: list[Clip] = []
    for record in read_records(path):
        match record.parts:
            case (MediaFile() as file, str(text)):
                sound = read_sound(file, probe(file), draw("speech benchmark", len(clips)) if varied else None)
                clips.append(Clip(sound, plain(text), record.speaker, file, text))
            case _:
                raise UserError(f"{record.where} is not a sound with its text. Give a file of such pairs.")
    return clips


def sounds(clips: Sequence[Clip]) -> list[np.ndarray]:
    return [clip.sound for clip in clips]


def words(clips: Sequence[Clip]) -> list[str]:
    return [clip.word for clip in clips]


def accuracy(heard: Sequence[str], clips: Sequence[Clip]) -> float:
    return float(np.mean([text == clip.word for text, clip in zip(heard, clips, strict=True)]))


def reconstruct(codec: AudioCodec, clips: Sequence[Clip], levels: int | None = None) -> list[Clip]:
    pairs = zip(clips, codec.encode(sounds(clips)), strict=True)
    return [replace(clip, sound=codec.decode(codes[:, :levels]), codes=codes) for clip, codes in pairs]


def spectral_error(made: Clip, real: Clip) -> float:
    one, other = made.sound, np.pad(real.sound, (0, len(made.sound) - len(real.sound)))
    present = torch.ones(1, len(one) // HOP, 1)
    return float(mel_error(resolve(torch.tensor(one)[None]), resolve(torch.tensor(other)[None]), present))


class Judges:
    """They have heard only real speech."""

    def __init__(self, train: list[Clip], valid: list[Clip], whisper: str | None, out: Path | None) -> None:
        self.train, self.valid, self.out = train, valid, out
        self.classifier = Classifier(word_features(sounds(train)), words(train))
        self.whisper = Transcriber(whisper) if whisper else None

    def hear(self, name: str, clips: Sequence[Clip]) -> Figures:
        yield f"{name}/clips", len(clips)
        yield f"{name}/classifier", self.classifier.accuracy(word_features(sounds(clips)), words(clips))
        if self.whisper:
            yield f"{name}/whisper", accuracy(self.whisper(sounds(clips)), clips)
        for number, clip in enumerate(clips) if self.out else ():
            save_sound(f"{self.out}/{name}-{number:03}-{clip.word[:40]}.wav", clip.sound)

    def voices(self, name: str, clips: Sequence[Clip]) -> Figures:
        """Over all pairs of speakers: does the sound made for them differ in the direction that their real sound does?

        By chance, half of the pairs do. The slope is 0 if the speaker changes nothing, and 1 if as much as in reality.
        """
        speakers = sorted({clip.speaker for clip in clips if clip.speaker})
        for trait in ("pitch", "spectrum") if len(speakers) > 1 else ():
            made, real = (self._profiles(trait, each, speakers) for each in (clips, self.valid))
            first, second = np.array(list(combinations(range(len(speakers)), 2))).T
            moved, apart = made[first] - made[second], real[first] - real[second]
            along = np.nansum(moved * apart, 1)  # A sound without a pitch has not moved.
            yield f"{name}/{trait}/pairs_toward_speaker", float(np.mean(along > 0))
            yield f"{name}/{trait}/slope", float(along.sum() / np.nansum(apart**2))

    def _profiles(self, trait: str, clips: Sequence[Clip], speakers: Sequence[str]) -> np.ndarray:
        """[speakers, values]"""
        if trait == "pitch":
            values = np.array([[pitch(clip.sound)] for clip in clips])
        else:
            # Speakers have said different words, so each word's own spectrum is taken away.
            usual, said = spectra(sounds(self.train)).mean(1), np.array(words(self.train))
            values = spectra(sounds(clips)).mean(1) - [usual[said == clip.word].mean(0) for clip in clips]
            values -= values.mean(1, keepdims=True)
        known = np.ma.masked_invalid(values)
        groups = (known[[clip.speaker == speaker for clip in clips]] for speaker in speakers)
        return np.stack([np.ma.filled(np.ma.median(group, 0), np.nan) for group in groups])


def codec_figures(codec: AudioCodec, judges: Judges, varied: Sequence[Clip]) -> Figures:
    train, valid, size = [*judges.train, *varied], judges.valid, codec.shape.codebook_size
    train_codes, valid_codes = codec.encode(sounds(train)), codec.encode(sounds(valid))
    made = valid
    for level in range(1, codec.shape.levels + 1):
        made = reconstruct(codec, valid, level)
        shares = np.unique_counts(np.concatenate(valid_codes)[:, level - 1]).counts / sum(map(len, valid_codes))
        yield f"level {level}/spectral_error", float(np.mean(list(map(spectral_error, made, valid))))
        yield f"level {level}/codebook_use", len(shares) / size
        yield f"level {level}/perplexity", float(np.exp(-shares @ np.log(shares)))
    first_level = Classifier(code_features(train_codes, size), words(train))
    yield "level 1/word_accuracy", first_level.accuracy(code_features(valid_codes, size), words(valid))
    yield from judges.hear("real", valid)
    yield from judges.hear("reconstructed", made)
    yield from judges.voices("reconstructed", made)


def model_figures(model: Any, judges: Judges, varied: Sequence[Clip]) -> Figures:
    codec, valid = model.tokenizers.audio, judges.valid
    heard = model.generate_all([Request("", inputs=[clip.file], temperature=0, max_tokens=16) for clip in valid])
    yield "transcription/accuracy", accuracy([plain(result.text) for result in heard], valid)

    texts = sorted({clip.word: clip.text for clip in judges.train}.values())
    free: list[Asked] = [(text, None, seed) for seed, text in enumerate(texts * TAKES)]
    # A reference says another word than the one asked for. All speakers share a seed, so that only the voice differs.
    voiced: list[Asked] = []
    speakers = sorted({clip.speaker for clip in valid if clip.speaker})[:MOST_SPEAKERS]
    for speaker, (seed, text) in product(speakers, enumerate(texts)):
        if others := [clip for clip in valid if clip.speaker == speaker and clip.word != plain(text)]:
            voiced.append((text, others[seed % len(others)], seed))
    groups = {
        "reconstructed": reconstruct(codec, valid),
        "varied_training_clips": reconstruct(codec, varied[: len(valid)]),
    }
    for name, asked in {"generated": free, "generated_in_a_voice": voiced}.items():
        if not asked:
            continue
        requests = [
            Request(text, to="audio", voice=like.file if like else None, seed=seed) for text, like, seed in asked
        ]
        results = model.generate_all(requests)
        pairs = zip(results, asked, strict=True)
        groups[name] = [
            Clip(result.sound, plain(text), like.speaker if like else None, codes=result.codes)
            for result, (text, like, _) in pairs
        ]
        yield f"{name}/ended_by_itself", float(np.mean([result.finish_reason == "end" for result in results]))
        yield from judges.hear(name, groups[name])
        yield from judges.voices(name, groups[name])
    yield from novelty(reconstruct(codec, judges.train), groups)


def novelty(train: Sequence[Clip], groups: dict[str, list[Clip]]) -> Figures:
    """The distance to the nearest training clip. All sounds have come out of the decoder, so a repeat has 0."""
    train_spectra = spectra(sounds(train))
    for name, clips in groups.items():
        by_codes = [min(code_distance(clip.codes, other.codes) for other in train) for clip in clips]
        by_spectrum = np.sqrt(squared_distances(spectra(sounds(clips)), train_spectra).min(1) / train_spectra[0].size)
        for measure, distances in {"codes": by_codes, "spectrum": by_spectrum}.items():
            yield f"{name}/nearest_training_clip/{measure}/median", float(np.median(distances))
            yield f"{name}/nearest_training_clip/{measure}/least", float(np.min(distances))


def code_distance(one: np.ndarray, other: np.ndarray) -> float:
    """The share of the longer one's codes that the other does not have in the same place."""
    return 1 - np.count_nonzero(one[: len(other)] == other[: len(one)]) / max(one.size, other.size)


def measure(source: Path, train: Path, valid: Path, whisper: str | None, out: Path | None) -> Figures:
    model = None if AudioCodec.is_in(source) else megatron_ernie.load(source)
    codec = AudioCodec.load(source) if model is None else model.tokenizers.audio
    if codec is None:
        raise UserError(f"{source} has no audio codec. Name a model that was trained on sound, or a codec's folder.")
    judges, varied = Judges(read_clips(train), read_clips(valid), whisper, out), read_clips(train, varied=True)
    yield from codec_figures(codec, judges, varied)
    if model is not None:
        yield from model_figures(model, judges, varied)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality.speech", description="Judge spoken words.")
    parser.add_argument("source", type=Path, metavar="MODEL_OR_CODEC")
    parser.add_argument("--train", type=Path, required=True, metavar="FILE", help="the clips that it was trained on")
    parser.add_argument("--valid", type=Path, required=True, metavar="FILE", help="other clips of the same words")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write the sounds and speech.json here")
    parser.add_argument("--whisper", default="openai/whisper-tiny", help="the second judge; '' leaves it out")
    options, figures = parser.parse_args(), {}
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    try:
        for name, value in measure(options.source, options.train, options.valid, options.whisper, options.out):
            figures[name] = value
            print(f"{name:<64}{value:.4g}", flush=True)
    except UserError as error:
        parser.error(str(error))
    if options.out:
        (options.out / "speech.json").write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
