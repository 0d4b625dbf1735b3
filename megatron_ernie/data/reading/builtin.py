"""Data that every machine has.

`builtin:python` is this Python's own documentation and library source, and `builtin:media` is synthetic.
"""

import json
import sys
import sysconfig
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

from megatron_ernie.data.cache import Job, Manifest, provide
from megatron_ernie.data.draws import digest

NAME = "builtin:python"
MEDIA = {
    "builtin:media": ("images", "clips", "sounds"),
    "builtin:images": ("images",),
    "builtin:clips": ("clips",),
    "builtin:sounds": ("sounds",),
}
NAMES = (NAME, *MEDIA)
TESTS = {"test", "tests", "idle_test"}
GENERATED = {"encodings", "pydoc_data", "entities", "stringprep", "locale", "_casefix", "_opcode_metadata"}
# Many systems ship these apart or not at all, and the corpus should be much the same everywhere.
OPTIONAL = {"distutils", "ensurepip", "idlelib", "lib2to3", "tkinter", "turtle", "turtledemo"}
LEFT_OUT = TESTS | GENERATED | OPTIONAL


def builtin_files(name: str, cache: Path, text_key: str) -> list[Path]:
    """The files that one of NAMES stands for, written to the cache when they are first asked for."""
    return [builtin_corpus(cache, text_key)] if name == NAME else [_shard(cache, kind) for kind in MEDIA[name]]


def documents() -> Iterator[tuple[str, str]]:
    """The name and text of each topic of `help()`, then of each module of the standard library."""
    yield from sorted(topics.items())
    library = Path(sysconfig.get_path("stdlib"))
    for module in sorted(sys.stdlib_module_names - LEFT_OUT):
        for path in [*library.glob(f"{module}.py"), *sorted(library.glob(f"{module}/**/*.py"))]:
            name = path.relative_to(library)
            if LEFT_OUT.isdisjoint(name.with_suffix("").parts):
                with tokenize.open(path) as source:
                    yield name.as_posix(), source.read()


def builtin_corpus(cache: Path, text_key: str) -> Path:
    """The corpus as a file of JSON lines in the cache, written when it is first asked for."""
    lines = (json.dumps({"name": name, text_key: text}) + "\n" for name, text in documents() if text.strip())
    entry = cache / "builtin" / digest(sys.version, sys.base_prefix, text_key)
    return _cached(entry / "python.jsonl", lambda path: path.write_text("".join(lines), encoding="utf-8"))


def _shard(cache: Path, kind: str) -> Path:
    from megatron_ernie.data.reading import synthetic

    samples = {"images": synthetic.images, "clips": synthetic.clips, "sounds": synthetic.sounds}[kind]
    entry = cache / "builtin" / digest(kind, synthetic.VERSION)
    return _cached(entry / f"{kind}.tar", lambda path: synthetic.write_shard(path, samples()))


def _cached(file: Path, write: Callable[[Path], object]) -> Path:
    def fill(draft: Path, _: object) -> Manifest:
        write(draft / file.name)
        return {}

    provide([Job(file.parent, 1, fill)])[0].verify()
    return file
