"""A whole preparation: scan, find copies, write shards, report. Ranks meet between the phases, and share only files."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar, cast

from megatron_ernie.data.cache import read_manifest
from megatron_ernie.data.curation.benchmarks import index_benchmarks
from megatron_ernie.data.curation.classifier import Classifier
from megatron_ernie.data.curation.duplicates import confirm_chunk, count_partitions, match_partition
from megatron_ernie.data.curation.folder import OutFolder, record_of, writing_in
from megatron_ernie.data.curation.pieces import Content, content_of, provide, sums_of
from megatron_ernie.data.curation.plan import Inputs, make_plan
from megatron_ernie.data.curation.provision import Named, save_tokenizers
from megatron_ernie.data.curation.report import REPORT, summarize, write_report
from megatron_ernie.data.curation.room import check_room, estimate_disk, in_units
from megatron_ernie.data.curation.scan import check_damage, scan_chunk
from megatron_ernie.data.curation.settings import PrepareConfig
from megatron_ernie.data.curation.shards import ShardPlan, Writer, plan_shards
from megatron_ernie.data.curation.work import Work
from megatron_ernie.data.curation.workers import cores_per_rank, run_tasks
from megatron_ernie.data.indexing.prepared import TOKENIZERS
from megatron_ernie.data.indexing.preparing import write_manifest
from megatron_ernie.data.indexing.sources import write_sources
from megatron_ernie.data.reading.formats import PREPARATION
from megatron_ernie.errors import UserError
from megatron_ernie.files import discard, publishing, read_json
from megatron_ernie.parallel.device import choose_device
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.bundle import open_tokenizers

log = logging.getLogger(__name__)

T = TypeVar("T")
Fill = Callable[[int, Path], Content]
"""Writes the piece of that number into an empty folder."""

_PER_NODE = ("prepare.workers", "data.cache_dir")


class Screen(Protocol):
    def say(self, line: str) -> None: ...

    def working(self, activity: str, share: float) -> None: ...


def prepare(config: PrepareConfig, world: World, screen: Screen) -> None:
    """Clean and tokenize the data into `prepare.out`, or go on where an earlier call stopped."""
    settings = {key: value for key, value in config.flat().items() if key not in _PER_NODE}
    world.agree(settings, "Start all nodes with the same config and overrides.")
    with ExitStack() as resources:
        preparation = _Preparation(config, world, screen)
        if preparation.lead(preparation.claim, resources):
            screen.say(f"{config.prepare.out} is prepared already.")
        else:
            work = preparation.scan()
            preparation.find_copies(work)
            preparation.write(work)
        preparation.lead(preparation.finish)


class _Preparation:
    """All ranks go through the phases. What `lead` calls runs on the leader, which alone knows the folder."""

    def __init__(self, config: PrepareConfig, world: World, screen: Screen) -> None:
        self.config, self.world, self.screen, self.out = config, world, screen, config.prepare.out
        self.workers = config.prepare.workers or cores_per_rank()
        has_networks = config.prepare.classifier.model or config.tokenizers.vision.path or config.tokenizers.audio.path
        with world.together():
            self.device = choose_device(config.prepare.device if has_networks else "cpu", "prepare.device")

    def lead(self, function: Callable[..., T], *arguments: object) -> T:
        """All ranks get the leader's result, or its error."""
        with self._together():
            result = function(*arguments) if self.world.leads else None
        return cast(T, self.world.share(result))

    def claim(self, resources: ExitStack) -> bool:
        """Returns whether there is nothing to do."""
        config = self.config
        self.inputs, self.named = Inputs(config), Named(config.tokenizers)
        if config.prepare.classifier.model:
            Classifier(config.prepare.classifier, self.device)  # A mistake should not wait for the scan's end.
        self.folder = OutFolder(self.out, record_of(config, self.inputs, self.named.fingerprints()))
        resources.enter_context(self.folder.claim())
        return self.folder.is_done

    def scan(self) -> Work:
        try:
            work = self.lead(self._plan)
            self._spread("Scanning", partial(scan_chunk, work), work.scans)
            return self.lead(self._take_in_scans, work)
        except UserError:
            if self.world.leads:
                with writing_in(self.out):
                    self.folder.reopen()
            raise

    def find_copies(self, work: Work) -> None:
        if self.config.prepare.duplicates.enabled:
            count = self.lead(count_partitions, work)
            self._spread("Finding copies", partial(match_partition, work, count), work.pieces("pairs", count))
            copies = work.pieces("copies", len(work.plan.chunks))
            self._spread("Confirming copies", partial(confirm_chunk, work, count), copies)

    def write(self, work: Work) -> None:
        shards = self.lead(lambda: plan_shards(work, self.inputs.parts))
        if self.device.type == "cuda" and not self.config.prepare.workers:
            self.workers = 1  # Each would hold its own copy of the networks on the rank's GPU.
        self._spread("Writing shards", Writer(work, shards, self.device).write, work.pieces("written", len(shards)))
        self.lead(self._publish, work, shards)

    def finish(self) -> None:
        discard(self.folder.work)
        report = read_json(self.out / REPORT)
        for line in summarize(report, self.out):
            self.screen.say(line)
        if not report["kept"]:
            raise UserError("the steps removed every document. Ease them, and choose another prepare.out.")
        self.screen.say(f"To train on it: ernie train CONFIG data.train={self.out}")

    def _plan(self) -> Work:
        config, folder = self.config, self.folder
        if config.data.valid:
            log.warning("data.valid is not prepared. Name the same files when training, or prepare them on their own.")
        work = Work(config, make_plan(self.inputs, config, folder.work), folder.work, folder.record.key)
        self.estimate = estimate = estimate_disk(work, self.named)
        self.screen.say(
            f"{in_units(sum(span.size for span in work.plan.spans))} of input will take about "
            f"{in_units(estimate.result)} if nothing is removed, and {in_units(estimate.scratch)} more meanwhile."
        )
        if config.prepare.check_disk:
            check_room(estimate, self.out)
        if paths := list(self.inputs.benchmarks):
            index = partial(index_benchmarks, paths, config.data.text_key, config.prepare.decontamination)
            _warn_of(provide(work.benchmarks, index, self.out))
        return work

    def _take_in_scans(self, work: Work) -> Work:
        work = work.with_scans()
        check_damage(work)
        _warn_of(provide(work.tokenizers, partial(save_tokenizers, work, self.named, self.screen.working), self.out))
        return work

    def _spread(self, activity: str, fill: Fill, pieces: Sequence[Path]) -> None:
        """Each rank checks its share of the pieces that are there, and writes its share of the others."""
        found = self.lead(lambda: [piece.exists() for piece in pieces])
        if any(found):
            self.screen.say(f"{activity}: {sum(found):,} of {len(found):,} chunks were done before.")
        own = sorted(range(len(pieces)), key=found.__getitem__)[self.world.rank :: self.world.size]
        task = partial(_provide_one, pieces, fill, self.out)
        with self._together(), closing(run_tasks(task, own, self.workers)) as results:
            self.screen.working(activity, 0)
            for count, damage in enumerate(results, 1):
                _warn_of(damage)
                self.screen.working(activity, count / len(own))

    def _publish(self, work: Work, shards: Sequence[ShardPlan]) -> None:
        """Makes the folders usable. One of which nothing is left is no source."""
        out, tokenizers = self.out, open_tokenizers(work.tokenizers)
        write_report(work, shards, self.estimate)
        filled = [shard for shard in shards if read_manifest(shard.path)["modalities"]]
        folders = {shard.folder for shard in filled}
        for folder in (out / part.folder for part in self.inputs.parts):
            if folder in folders:
                write_manifest(folder, [shard.name for shard in filled if shard.folder == folder], tokenizers)
            elif folders:
                log.warning("Nothing is left of the source %s, so training will go without it.", folder.name)
        if sources := [source for source in self.inputs.sources if out / source.path in folders]:
            with publishing(out / TOKENIZERS) as draft:
                tokenizers.save(draft)
            write_sources(out, sources)
        others = (path for each in {out, *folders} for path in (*each.glob("[!.]*"), *(each / TOKENIZERS).rglob("*")))
        sums = sums_of(set(others) - {out / PREPARATION}, out)
        for piece in work.pieces("written", len(shards)):
            sums |= content_of(piece)["results"]
        self.folder.mark_done(sums)

    @contextmanager
    def _together(self) -> Iterator[None]:
        with self.world.together(), writing_in(self.out):
            yield


def _provide_one(pieces: Sequence[Path], fill: Fill, out: Path, number: int) -> str | None:
    return provide(pieces[number], partial(fill, number), out)


def _warn_of(damage: str | None) -> None:
    if damage:
        log.warning("%s was damaged, and is made again.", damage)
