"""Write a small corpus of text that every machine has: this Python's own documentation and library source."""

import argparse
import json
import os
import sys
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

TESTS = {"test", "tests", "idle_test"}
GENERATED = {"encodings", "pydoc_data", "entities", "stringprep", "locale", "_casefix", "_opcode_metadata"}
# Many systems ship these apart or not at all, and the corpus should be much the same everywhere.
OPTIONAL = {"distutils", "ensurepip", "idlelib", "lib2to3", "tkinter", "turtle", "turtledemo"}
LEFT_OUT = TESTS | GENERATED | OPTIONAL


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


def write_corpus(out: Path) -> None:
    """Write one JSON object a line. `out` appears only once it is whole."""
    lines = [json.dumps({"name": name, "text": text}) + "\n" for name, text in documents() if text.strip()]
    out.parent.mkdir(parents=True, exist_ok=True)
    partial = out.with_name(f".{out.name}.{os.getpid()}")
    try:
        partial.write_text("".join(lines), encoding="utf-8")
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT.jsonl")
    out = parser.parse_args().out
    try:
        write_corpus(out)
    except OSError as error:
        parser.error(f"cannot write {out}: {error}")
