"""A result with several sources: a prepared folder for each, and a list of them that stands in for `data.train`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from megatron_ernie.data.indexing.prepared import PREPARED, refuse_link
from megatron_ernie.data.reading.formats import SOURCES
from megatron_ernie.data.settings import DataSettings, SourceSettings
from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path
from megatron_ernie.settings import Settings


class _Stored(Settings):
    sources: Annotated[tuple[SourceSettings, ...], Field(min_length=1)]


def write_sources(folder: Path, sources: Sequence[SourceSettings]) -> None:
    PREPARED.write(folder / SOURCES, {"sources": [source.model_dump() for source in sources]})


def with_prepared_sources(settings: DataSettings) -> DataSettings:
    """The settings, with each such result replaced by the entries that it was prepared from."""
    return settings.model_copy(
        update={"train": tuple(_expand(settings.train, True)), "valid": tuple(_expand(settings.valid, False))}
    )


def source_paths(patterns: Sequence[str], key: str) -> list[str]:
    """The patterns, with each such result replaced by its folders. `key` is the option that they came from."""
    if "" in patterns:
        raise UserError(f"{key} is empty. Give a file, folder, glob or Megatron prefix.")
    entries = _expand([SourceSettings(path=pattern) for pattern in patterns], False)
    return list(dict.fromkeys(entry.path for entry in entries))


def _expand(entries: Sequence[SourceSettings], weights_count: bool) -> Iterator[SourceSettings]:
    for entry in entries:
        folder = user_path(entry.path)
        if not os.path.isfile(folder / SOURCES):  # noqa: PTH113 (never raises)
            yield entry
            continue
        sources = _read(folder)
        has_own = entry != SourceSettings(path=entry.path)
        if weights_count and (has_own or (len(entries) > 1 and sources[0].weight)):
            paths = ", ".join(dict.fromkeys(source.path for source in sources))
            raise UserError(
                f"data.train: {entry.path} holds several sources, with their own weights and directions. Name it alone "
                f"and bare, or give each of its folders an entry: {paths}."
            )
        yield from sources if weights_count else (source.model_copy(update={"weight": None}) for source in sources)


def _read(folder: Path) -> list[SourceSettings]:
    sources = PREPARED.read(folder / SOURCES).parse(_Stored).sources
    for source in sources:
        if not source.path.replace("-", "").isalnum():
            raise PREPARED.damaged(folder / SOURCES, f"lists {source.path}, which is no folder of its own")
        refuse_link(folder / source.path)
    return [source.model_copy(update={"path": str(folder / source.path)}) for source in sources]
