"""A whole preparation: scan, find copies, write shards, report. Ranks meet between the phases, and share only files."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol

from megatron_ernie.data.cache import is_whole, read_manifest
from megatron_ernie.data.curation.benchmarks import index_benchmarks
from megatron_ernie.data.curation.classifier import Classifier
from megatron_ernie.data.curation.duplicates import confirm_chunk, count_partitions, match_partition
from megatron_ernie.data.curation.folder import OutFolder, record_of
from megatron_ernie.data.curation.notes import Work
from megatron_ernie.data.curation.plan import Inputs, Plan, make_plan
from megatron_ernie.data.curation.provision import Named, provide_tokenizers
from megatron_ernie.data.curation.report import REPORT, summarize, write_report
from megatron_ernie.data.curation.room import check_room, estimate_disk, in_units
from megatron_ernie.data.curation.scan import scan_chunk
from megatron_ernie.data.curation.settings import PrepareConfig
from megatron_ernie.data.curation.shards import ShardPlan, Writer, plan_shards
from megatron_ernie.data.curation.workers import State, cores_per_rank, run_tasks
from megatron_ernie.data.indexing.prepared import SHARDS, TOKENIZERS
from megatron_ernie.data.indexing.preparing import write_manifest
from megatron_ernie.data.indexing.sources import write_sources
from megatron_ernie.errors import UserError
from megatron_ernie.files import publishing, read_json
from megatron_ernie.parallel.device import choose_device
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.bundle import open_tokenizers

log = logging.getLogger(__name__)

_PER_NODE = ("prepare.workers", "data.cache_dir")


class Screen(Protocol):
    def say(self, line: str) -> None: ...

    def working(self, activity: str, share: float) -> None: ...


def prepare(config: PrepareConfig, world: World, screen: Screen) -> None:
    """Clean and tokenize the data into `prepare.out`, or go on where an earlier call stopped."""
    settings = {key: value for key, value in config.flat().items() if key not in _PER_NODE}
    world.agree(settings, "Start all nodes with the same config and overrides.")
    with ExitStack() as resources:
        preparation = _Preparation(config, world, screen, resources)
        if world.share(world.leads and preparation.folder.is_done):
            screen.say(f"{config.prepare.out} is prepared already.")
        else:
            work = preparation.scan()
            preparation.find_copies(work)
            preparation.write(work)
        preparation.finish()


class _Preparation:
    def __init__(self, config: PrepareConfig, world: World, screen: Screen, resources: ExitStack) -> None:
        self.config, self.world, self.screen, self.folder = config, world, screen, OutFolder(config.prepare.out)
        self.workers = config.prepare.workers or cores_per_rank()
        with world.together():
            has_networks = (
                config.prepare.classifier.model or config.tokenizers.vision.path or config.tokenizers.audio.path
            )
            self.device = choose_device(config.prepare.device if has_networks else "cpu", "prepare.device")
            if world.leads:
                self.inputs, self.named = Inputs(config), Named(config.tokenizers)
                if config.prepare.classifier.model:
                    Classifier(config.prepare.classifier, self.device)  # A mistake should not wait for the scan's end.
                resources.enter_context(self.folder.claim(record_of(config, self.inputs, self.named.fingerprints())))

    def scan(self) -> Work:
        plan = None
        try:
            with self._together():
                if self.world.leads:
                    plan = self._plan()
            work = Work(self.config, self.world.share(plan), self.folder.work)  # type: ignore[arg-type]
            self._spread(
                "Scanning", scan_chunk, work, (is_whole(work.scan(each)) for each in range(len(work.plan.chunks)))
            )
            with self._together():
                if self.world.leads:
                    provide_tokenizers(work, self.named, self.screen.working)
        except UserError:
            if self.world.leads:
                with self.folder.writing():
                    self.folder.reopen()
            raise
        return work

    def find_copies(self, work: Work) -> None:
        if self.config.prepare.duplicates.enabled:
            job = work, self.world.share(count_partitions(work) if self.world.leads else 0)
            paired = (is_whole(work.entry("pairs", each)) for each in range(job[1]))
            self._spread("Finding copies", match_partition, job, paired)
            confirmed = (is_whole(work.entry("copies", each)) for each in range(len(work.plan.chunks)))
            self._spread("Confirming copies", confirm_chunk, job, confirmed)

    def write(self, work: Work) -> None:
        shards = self.world.share(plan_shards(work, self.inputs.parts) if self.world.leads else [])
        writer = Writer(work, shards, self.device)
        if self.device.type == "cuda" and not self.config.prepare.workers:
            self.workers = 1  # Each would hold its own copy of the networks on the rank's GPU.
        self._spread("Writing shards", Writer.write, writer, map(writer.is_done, range(len(shards))))
        with self._together():
            if self.world.leads:
                write_report(work, shards, self.estimate)
                self._publish(work, shards)

    def finish(self) -> None:
        out = self.config.prepare.out
        with self._together():
            if self.world.leads:
                self.folder.finish()
                report = read_json(out / REPORT)
                for line in summarize(report, out):
                    self.screen.say(line)
                if not report["kept"]:
                    raise UserError("the steps removed every document. Ease them, and choose another prepare.out.")
                self.screen.say(f"To train on it: ernie train CONFIG data.train={out}")

    def _plan(self) -> Plan:
        config, folder = self.config, self.folder
        for name in ("scans", "pairs", "copies", "written"):
            (folder.work / name).mkdir(parents=True, exist_ok=True)
        if config.data.valid:
            log.warning("data.valid is not prepared. Name the same files when training, or prepare them on their own.")
        work = Work(config, make_plan(self.inputs, config, folder.work), folder.work)
        self.estimate = estimate = estimate_disk(work, self.named)
        self.screen.say(
            f"{in_units(sum(span.size for span in work.plan.spans))} of input will take about "
            f"{in_units(estimate.result)} if nothing is removed, and {in_units(estimate.scratch)} more meanwhile."
        )
        if config.prepare.check_disk:
            check_room(estimate, folder.path)
        if self.inputs.benchmarks:
            with publishing(folder.work / "benchmarks") as draft:
                index_benchmarks(
                    list(self.inputs.benchmarks), config.data.text_key, config.prepare.decontamination, draft
                )
        return work.plan

    def _spread(self, activity: str, task: Callable[[State, int], None], state: State, done: Iterable[bool]) -> None:
        """Runs the tasks that the leader does not find `done`. It reports on its own share of them."""
        found = self.world.share(list(done) if self.world.leads else [])
        if any(found):
            self.screen.say(f"{activity}: {sum(found):,} of {len(found):,} chunks were done before.")
        own = [number for number, is_done in enumerate(found) if not is_done][self.world.rank :: self.world.size]
        with self._together():
            self.screen.working(activity, 0)
            for count, _ in enumerate(run_tasks(task, state, own, self.workers), 1):
                self.screen.working(activity, count / len(own))

    def _publish(self, work: Work, shards: Sequence[ShardPlan]) -> None:
        """Makes the folders usable. One of which nothing is left is no source."""
        out, tokenizers = self.folder.path, open_tokenizers(work.folder / "tokenizers")
        filled = [shard for shard in shards if read_manifest(shard.folder / SHARDS / shard.name)["modalities"]]
        folders = {shard.folder for shard in filled}
        for folder in (out / part.folder for part in self.inputs.parts):
            if folder in folders:
                write_manifest(folder, [shard.name for shard in filled if shard.folder == folder], tokenizers)
            elif folders:
                log.warning("Nothing is left of the source %s, so training will go without it.", folder.name)
        if sources := [source for source in self.inputs.sources if out / source.path in folders]:
            tokenizers.save(out / TOKENIZERS)
            write_sources(out, sources)

    @contextmanager
    def _together(self) -> Iterator[None]:
        with self.world.together(), self.folder.writing():
            yield
