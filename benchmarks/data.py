"""The data path: tokenizing, feeding from shards, a trainer's waiting, preparing, and starting on a huge corpus."""

import json
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import tokenizers as peer
import torch

from benchmarks.measure import OURS, SMALL_MODEL, Options, Result, race
from benchmarks.ranks import run_ranks
from megatron_ernie.data.arrays import CHECKSUMS, write_checksums
from megatron_ernie.data.corpus import Corpus
from megatron_ernie.data.curation.run import prepare
from megatron_ernie.data.curation.settings import PrepareConfig
from megatron_ernie.data.indexing.prepared import PREPARED, SHARDS, TEXT_DRAWS, TOKENIZERS
from megatron_ernie.data.indexing.preparing import write_manifest, write_shard
from megatron_ernie.data.indexing.shard import ShardWriter
from megatron_ernie.data.reading import builtin, synthetic
from megatron_ernie.data.reading.formats import MANIFEST
from megatron_ernie.data.reading.records import Record, read_records
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.data.streaming.mixture import CLASSES, Weights
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.tokenizers.audio.settings import AudioArchitecture
from megatron_ernie.tokenizers.bpe import BpeTokenizer
from megatron_ernie.tokenizers.bpe_export import as_tokenizers
from megatron_ernie.tokenizers.bpe_training import learn_merges
from megatron_ernie.tokenizers.bundle import Tokenizers, open_tokenizers
from megatron_ernie.tokenizers.vision.settings import VisionArchitecture
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer
from megatron_ernie.training.progress import Display
from megatron_ernie.training.run import train
from megatron_ernie.training.settings import Config

CPU = torch.device("cpu")
VOCABULARY, DOCUMENT, CORPUS = 8192, 2500, 2_000_000
"""Tokens, and the characters of a document and of the corpus."""
SEQ_LEN, SEQUENCES = 8192, 8
HUGE_SHARDS, HUGE_TOKENS, HUGE_DOCUMENT = 10_000, 2 * 10**12, 1000
OPEN_FILES = 256
MOSTLY_MEDIA = dict(zip(CLASSES, (24, 7, 6, 3, 22, 35, 3, 0, 0), strict=True))
"""Three quarters media. Unweighted, three quarters of the positions here are text."""


def run(options: Options) -> Iterator[Result]:
    source = "".join(text for _, text in builtin.documents())[:CORPUS]
    texts = [source[start : start + DOCUMENT] for start in range(0, len(source), DOCUMENT)]
    text = BpeTokenizer(learn_merges(texts, VOCABULARY, None))
    # Untrained, and narrow so that encoding takes little time. The scales, and so the packing, are the defaults.
    vision = VisionArchitecture(stride=2, widths=(32,), blocks=1, vit_width=32, vit_layers=1, bits=(16,), frames=5)
    bundle = Tokenizers(text, VisionTokenizer(vision).eval(), AudioCodec(AudioArchitecture(width=8, layers=1)).eval())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield _tokenizing(folder / "text", texts[::2], text)
        _write(folder / "mixture", texts[: len(texts) // 4] + _media(folder), bundle)
        for kind, tokenizers in (("text", Tokenizers(text)), ("mixture", bundle)):
            yield _feeding(folder / kind, tokenizers)
            yield _waiting(folder / kind, options.device)
        yield _feeding(folder / "mixture", bundle, MOSTLY_MEDIA)
        if not options.quick:
            yield from _preparing(folder, source.split())
            yield _starting(folder / "huge", text)


def _write(folder: Path, documents: list[Any], tokenizers: Tokenizers) -> None:
    write_shard(folder, "0", documents, tokenizers, DataSettings.model_validate({"train": "-", "media_variants": 1}))
    write_manifest(folder, ["0"], tokenizers)


def _media(folder: Path) -> list[Record]:
    records: list[Record] = []
    for samples in (synthetic.images(48), synthetic.clips(8), synthetic.sounds(48)):
        synthetic.write_shard(shard := folder / f"{len(records)}.tar", samples)
        records += read_records(shard)
    return records


def _tokenizing(folder: Path, texts: list[str], tokenizer: BpeTokenizer) -> Result:
    """Both use every core. Ours also hashes each text and writes its tokens to disk; the peers only encode."""
    same = as_tokenizers(tokenizer)
    assert same.encode(texts[0], add_special_tokens=False).ids == tokenizer.encode(texts[:1])[0].tolist()
    # Our vocabulary costs `tokenizers` a normalizer, so it also runs with one of its own kind and the same size.
    own = peer.ByteLevelBPETokenizer()
    own.train_from_iterator(texts, VOCABULARY, show_progress=False)
    native = peer.Tokenizer.from_str(own.to_str())
    _write(folder, texts, Tokenizers(tokenizer))
    settings = DataSettings.model_validate({"train": "-"})
    contenders: dict[str, Callable[[], object]] = {
        OURS: partial(write_shard, folder, "0", texts, Tokenizers(tokenizer), settings),
        "tokenizers, our vocabulary": partial(same.encode_batch_fast, texts, add_special_tokens=False),
        "tokenizers, its byte-level BPE": partial(native.encode_batch_fast, texts, add_special_tokens=False),
    }
    case = f"tokenizing {len(texts)} documents to a shard, on {os.cpu_count()} threads"
    return Result(case, race(contenders, CPU, rounds=3, repeats=1), sum(map(len, texts)) / 1e6, "M characters/s")


def _feeding(folder: Path, tokenizers: Tokenizers, weights: Weights | None = None) -> Result:
    """Samples are far apart, as one rank's are in a large job, so that no window is packed for two batches."""
    data = Corpus(
        DataSettings.model_validate({"train": folder, "cache_dir": folder.parent / "cache", "media_variants": 1})
    )
    stream, threads = data.index(tokenizers).train_stream(SEQ_LEN, 1, 0, weights), torch.get_num_threads()
    torch.set_num_threads(1)
    times, tokens = [], []
    for step in range(21):
        start = time.perf_counter()
        batch = stream.batch(range(step * 4096, step * 4096 + SEQUENCES))
        times.append(time.perf_counter() - start)
        tokens.append(int(batch.real.sum()))
    torch.set_num_threads(threads)
    case = f"one core feeds {SEQUENCES} x {SEQ_LEN} packed tokens from shards: {folder.name}" + ", mostly media" * bool(
        weights
    )
    return Result(case, {OURS: statistics.median(times)}, statistics.mean(tokens) / 1e6, "M tokens/s")


def _train(data: Path, device: str, **settings: int) -> list[dict[str, float]]:
    """A real run, and its metrics."""
    folder = data.with_name(f"{data.name}-run")
    sections = {
        "run": {"dir": folder, "device": device},
        "data": {"train": data, "cache_dir": data.parent / "cache", "media_variants": 1},
        "model": SMALL_MODEL,
        "train": {"micro_batch": 1, **settings},
        "logging": {"tensorboard": False},
    }
    with Path(os.devnull).open("w") as nothing, redirect_stdout(nothing):
        train(Config.model_validate(sections))
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def _waiting(folder: Path, device: torch.device) -> Result:
    first, *steps = _train(folder, device.type, steps=16, seq_len=2048, global_batch=1)
    seconds = [
        (step["tokens"] - last["tokens"]) / step["tokens_per_s"]
        for last, step in zip([first, *steps], steps, strict=False)
    ]
    waited = sum(step["data_wait"] * each for step, each in zip(steps, seconds, strict=True)) / sum(seconds)
    note = f"{waited:.2%} of the steps after the first is spent waiting for data"
    return Result(
        f"a step of a small training run: {folder.name}", {OURS: statistics.median(seconds)}, notes={OURS: note}
    )


def _preparing(folder: Path, words: list[str]) -> Iterator[Result]:
    """Synthetic text, in which a tenth of the documents are near copies."""
    random, text = Random(0), ""
    (folder / "benchmark.txt").write_text(" ".join(words[:20_000]), encoding="utf-8")
    for scale in (1, 10):
        with (corpus := folder / f"corpus-{scale}.jsonl").open("w") as file:
            for number in range(2 * scale * CORPUS // DOCUMENT):
                text = "News: " + text if number % 10 == 9 else " ".join(random.choices(words, k=DOCUMENT // 7))
                file.write(json.dumps({"text": text}) + "\n")
        steps = {"workers": 1, "decontamination": {"benchmarks": str(folder / "benchmark.txt")}}
        sections = {"data": {"train": corpus}, "tokenizers": str(folder / "text")}
        config = PrepareConfig.model_validate(sections | {"prepare": steps | {"out": folder / f"out-{scale}"}})
        ((seconds, before, peak),) = run_ranks(1, _prepare_alone, config, timeout=600)
        note = f"peak memory {peak / 1e6:,.0f} MB, of which {before / 1e6:,.0f} MB before it began"
        size = corpus.stat().st_size / 1e6
        yield Result(f"preparing {scale}x ({size:.0f} MB) on one worker", {OURS: seconds}, size, "MB/s", {OURS: note})


def _prepare_alone(world: World, config: PrepareConfig) -> tuple[float, int, int]:
    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    before, start = peak(), time.perf_counter()
    prepare(config, world, Display(silent=True))
    return time.perf_counter() - start, before, peak()


def _starting(folder: Path, tokenizer: BpeTokenizer) -> Result:
    case = f"launch to the end of the first step, on {HUGE_TOKENS / 1e12:g}T tokens in {HUGE_SHARDS:,} shards"
    if not _write_huge(folder, tokenizer):
        return Result(case, {}, notes={OURS: "not run: the temporary folder's file system has no sparse files"})
    ((seconds, files),) = run_ranks(1, _start_alone, folder, timeout=600)
    note = f"{files} open files after 1,000 sequences, under a limit of {OPEN_FILES}"
    return Result(case, {OURS: seconds}, notes={OURS: note})


def _write_huge(folder: Path, tokenizer: BpeTokenizer) -> bool:
    """Every shard has a sparse file of tokens, and hard links to one real table of documents and its checksums."""
    _write(folder, ["text"], Tokenizers(tokenizer))
    contents, model = PREPARED.read(folder / MANIFEST).content, folder / SHARDS / "0"
    positions = HUGE_TOKENS // HUGE_SHARDS
    lengths = torch.full((positions // HUGE_DOCUMENT,), HUGE_DOCUMENT - 1).numpy()
    for name in ("train0.table", "manifest.json", CHECKSUMS):
        (model / name).unlink()
    writer = ShardWriter(model, "train0", "<u2")
    writer.add_rows(lengths.cumsum() - lengths, lengths)
    (entry,) = contents["shards"]
    entry["shards"][1] = writer.finish()
    os.truncate(model / TEXT_DRAWS, 8 * len(lengths))
    os.truncate(tokens := model / "train0.tokens", 0)
    os.truncate(tokens, 2 * positions)
    if tokens.stat().st_blocks * 512 > 2**20:
        return False
    write_checksums(model)
    entry["bytes"] = {name: (model / name).stat().st_size for name in entry["bytes"]}
    for number in range(1, HUGE_SHARDS):
        (shard := folder / SHARDS / str(number)).mkdir()
        with (shard / tokens.name).open("wb") as file:
            file.truncate(2 * positions)
        for name in entry["bytes"].keys() - {tokens.name}:
            (shard / name).hardlink_to(model / name)
        contents["shards"].append(entry | {"name": shard.name, "content": shard.name})
    PREPARED.write(folder / MANIFEST, contents)
    return True


def _start_alone(_: World, folder: Path) -> tuple[float, int]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    start = time.perf_counter()
    _train(folder, "cpu", steps=1, seq_len=256, global_batch=8)
    seconds = time.perf_counter() - start
    data = Corpus(DataSettings.model_validate({"train": folder, "cache_dir": folder.parent / "cache"}))
    data.index(open_tokenizers(folder / TOKENIZERS)).train_stream(256, 0, seed=0).batch(range(1000))
    return seconds, len(list(Path("/dev/fd").iterdir()))
