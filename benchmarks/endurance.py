"""Whether memory and open files stay flat over a long run of four modalities, with validation and checkpoints."""

import contextlib
import io
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import OURS, Options, Result
from benchmarks.ranks import run_ranks
from megatron_ernie.config import read_config
from megatron_ernie.parallel.world import World
from megatron_ernie.training.run import train
from megatron_ernie.training.settings import Config

TINY = Path(__file__).parents[1] / "examples" / "tiny.yaml"
STEPS, WINDOWS = 2000, 5
OVERRIDES = (
    f"train.steps={STEPS} train.seq_len=256 train.global_batch=2 train.valid_every=100 checkpoint.every=50 "
    "model.hidden=64 tokenizers.vision.steps=4 tokenizers.vision.video_steps=2 tokenizers.audio.steps=4 "
    "tokenizers.text.sample_characters=2e5 data.media_variants=2"
)


class Reading(NamedTuple):
    step: int
    megabytes: float
    files: int


def run(options: Options) -> Iterator[Result]:
    for ranks in (1,) if options.quick or options.device.type == "cuda" else (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            places = f"run.dir={folder}/run", f"data.cache_dir={folder}/cache", f"run.device={options.device.type}"
            config = read_config(Config, TINY, [*OVERRIDES.split(), *places, f"parallel.ep={ranks}"])
            began = time.perf_counter()
            readings = run_ranks(ranks, _watch_training, config, timeout=3600)
        notes = {f"rank {rank}": _summary(each) for rank, each in enumerate(readings)}
        yield Result(f"{STEPS:,} steps on EP{ranks}", {OURS: time.perf_counter() - began}, notes=notes)


def _watch_training(_: World, config: Config) -> list[Reading]:
    readings, done, metrics = list[Reading](), threading.Event(), config.run.dir / "metrics.jsonl"

    def watch() -> None:
        while not done.wait(0.25):
            if metrics.exists():
                pages = int(Path("/proc/self/statm").read_text().split()[1])
                step, files = metrics.read_bytes().count(b"\n"), len(list(Path("/proc/self/fd").iterdir()))
                readings.append(Reading(step, pages * os.sysconf("SC_PAGE_SIZE") / 1e6, files))

    threading.Thread(target=watch, daemon=True).start()
    with contextlib.redirect_stdout(io.StringIO()):
        train(config)
    done.set()
    return readings


def _summary(readings: list[Reading]) -> str:
    windows = [[each for each in readings if each.step * WINDOWS // STEPS == number] for number in range(WINDOWS)]
    memory = ", ".join(f"{statistics.median(each.megabytes for each in window):,.0f}" for window in windows)
    files = ", ".join(f"{statistics.median(each.files for each in window):.0f}" for window in windows)
    return f"medians of each {STEPS // WINDOWS} steps: {memory} MB resident; {files} open files"
