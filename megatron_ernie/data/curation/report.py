"""What each step removed: report.json, removed.jsonl, and the same for the screen."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_ernie.data.cache import read_manifest
from megatron_ernie.data.curation.pieces import content_of
from megatron_ernie.data.curation.room import Estimate, in_units
from megatron_ernie.data.curation.settings import PrepareSettings
from megatron_ernie.data.curation.shards import REMOVED, ShardPlan
from megatron_ernie.data.curation.work import Work
from megatron_ernie.files import sync, write_atomically

REPORT = "report.json"


def write_report(work: Work, shards: Sequence[ShardPlan], estimate: Estimate) -> None:
    out, pieces = work.config.prepare.out, work.pieces("written", len(shards))
    reasons: dict[str, Counter[str]] = {step: Counter() for step in _steps(work.config.prepare)}
    files: dict[str, Counter[str]] = {str(span.path): Counter(documents=0, kept=0) for span in work.plan.spans}
    with (out / REMOVED).open("wb") as removed:
        for piece in pieces:
            with (piece / REMOVED).open("rb") as part:
                shutil.copyfileobj(part, removed)
            for (path, *removal), count in content_of(piece)["counts"]:
                files[path].update(documents=count, kept=0 if removal else count)
                if removal:
                    reasons.setdefault(removal[0], Counter())[removal[1]] += count
    sync(out / REMOVED)
    manifests = [read_manifest(shard.path) for shard in shards]
    report = {
        "version": 1,
        **{key: sum(counts[key] for counts in files.values()) for key in ("documents", "kept")},
        "steps": {
            step: {"removed": each.total(), "reasons": dict(each.most_common())} for step, each in reasons.items()
        },
        "text_tokens": sum(manifest["shards"][1][2] for manifest in manifests),
        "shards": len(shards),
        "bytes": sum(size for manifest in manifests for size in manifest["bytes"].values()),
        "estimated_bytes": estimate.result,
        "files": files,
    }
    write_atomically(out / REPORT, json.dumps(report, indent=2) + "\n")


def summarize(report: dict[str, Any], out: Path) -> Iterator[str]:
    def line(name: str, count: int, rest: str = "") -> str:
        return f"{name:<20}{count:>14,}{count / max(1, report['documents']):>9.2%}  {rest}".rstrip()

    yield line("documents", report["documents"])
    for step, removed in report["steps"].items():
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in removed["reasons"].items())
        yield line(f"- {step}", removed["removed"], reasons)
    yield line("kept", report["kept"], f"{report['text_tokens']:,} tokens of text, {in_units(report['bytes'])} in all")
    yield f"{out / REMOVED} lists what was removed, and why."


def _steps(settings: PrepareSettings) -> list[str]:
    """Those that run, in their order. Damaged records get a line only if there are any."""
    duplicates = settings.duplicates
    steps = {
        "heuristics": settings.heuristics.enabled,
        "media size": settings.media_size.enabled,
        "decontamination": settings.decontamination.benchmarks,
        "exact duplicates": duplicates.enabled,
        "near duplicates": duplicates.enabled and (duplicates.near or duplicates.perceptual),
        "classifier": settings.classifier.model,
    }
    return [step for step, runs in steps.items() if runs]
