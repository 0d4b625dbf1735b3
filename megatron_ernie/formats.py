"""The version and the checksums of all that we store. docs/formats.md lists the formats.

Each stored thing has one record: a JSON file that holds its version, its content, the size and checksum of each file
that it covers, and a checksum of its own bytes.

    INDEX = Format("data index", version=1, remedy="Delete it, and it is built again.")

    with writing(folder), publishing(folder) as draft:
        ...
        INDEX.write(draft / "index.json", {"documents": 5}, covers=draft.rglob("*"))

    record = INDEX.read(folder / "index.json")   # Quick: the record, and the sizes of the files.
    record.verify("tokens.bin")                  # Reads that file, or without names all of them.
    record.content, record.parse(SomeModel)
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import xxhash
from pydantic import BaseModel, ValidationError

from megatron_ernie.errors import UserError
from megatron_ernie.files import write_atomically

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Content = TypeVar("Content", bound=BaseModel)
Hasher = xxhash.xxh3_64
_END = b"\n}\n"
"""In indented JSON, only the outermost object ends so."""


class DamagedError(UserError):
    """A stored file is missing, or is not what was written. Unlike an I/O error, this does not pass."""

    file: Path
    problem: str
    """Such as "is missing"."""


class Sum(NamedTuple):
    size: int
    checksum: str

    @classmethod
    def of(cls, file: Path) -> "Sum":
        with file.open("rb") as opened:
            return cls(file.stat().st_size, hashlib.file_digest(opened, Hasher).hexdigest())


def checksum(*parts: "ReadableBuffer") -> str:
    """Finds accidents at the speed of memory. It is no signature."""
    hasher = Hasher()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


@dataclass(frozen=True)
class Format:
    name: str
    """Such as "vision tokenizer"."""
    version: int
    remedy: str
    """What to do about a damaged one, as a sentence."""

    def write(
        self,
        file: Path,
        content: BaseModel | Mapping[str, Any],
        covers: Iterable[Path] | Mapping[Path, Sum] = (),
        payload: bytes = b"",
    ) -> None:
        """Write a record, atomically. `content` leaves the keys "version", "checksum" and "covers" to this.

        It `covers` files in or below its folder, which are read here unless their sums are given. A `payload` follows
        the JSON in the same file, for what must be replaced in one step.
        """
        if not isinstance(covers, Mapping):
            covers = {path: Sum.of(path) for path in covers if path.is_file() and path != file}
        stored = {"version": self.version, "checksum": ""}
        stored |= content.model_dump(mode="json") if isinstance(content, BaseModel) else content
        if covers:
            stored["covers"] = {path.relative_to(file.parent).as_posix(): covers[path] for path in sorted(covers)}
        text = json.dumps(stored, indent=2).encode() + b"\n"
        write_atomically(file, text.replace(b'""', f'"{checksum(text, payload)}"'.encode(), 1) + payload)

    def read(self, file: Path) -> "Record":
        """Check the version, the record's own checksum, and that each file that it covers has its size."""
        with self.reading(file):
            text, end, payload = file.read_bytes().partition(_END)
        try:
            content = dict(json.loads(text + end))
            version = content.pop("version")
            # Before the checksum, which a newer version may compute in another way.
            if version > self.version:
                raise UserError(
                    f"the {self.name} {file} was written by a newer megatron-ernie: it has version {version}, "
                    f"and this one reads version {self.version}. Upgrade to open it."
                )
            expected = content.pop("checksum")
            if expected != checksum(text.replace(expected.encode(), b"", 1), end, payload):
                raise self.damaged(file, "fails its checksum")
            sums = {name: Sum(*entry) for name, entry in content.pop("covers", {}).items()}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self.damaged(file, "is not the JSON that was written") from error
        if version < self.version:
            raise UserError(f"the {self.name} {file} has version {version}, which this megatron-ernie no longer reads.")
        for name, (size, _) in sums.items():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise self.damaged(file, f"lists {name}, which is outside its folder")
            with self.reading(file.parent / name):
                self.check_size(file.parent / name, (file.parent / name).stat().st_size, size)
        return Record(self, file, content, sums, payload)

    def check_size(self, file: Path, found: int, written: int) -> None:
        if found != written:
            raise self.damaged(file, f"has {found:,} bytes, not {written:,}")

    def damaged(self, file: Path, problem: str) -> DamagedError:
        error = DamagedError(f"the {self.name} is damaged: {file} {problem}. {self.remedy}")
        error.file, error.problem = file, problem
        return error

    @contextmanager
    def reading(self, file: Path) -> Iterator[None]:
        """A missing file is damage. Any other failure to read it is the storage's, and may pass."""
        try:
            yield
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            raise self.damaged(file, "is missing") from error
        except OSError as error:
            raise UserError(
                f"{file} cannot be read: {error.strerror}. Check its storage and permissions, and try again."
            ) from error


@dataclass(frozen=True)
class Record:
    format: Format
    file: Path
    content: dict[str, Any]
    sums: dict[str, Sum]
    """Of the files that it covers, by their paths from its folder."""
    payload: bytes

    def parse(self, model: type[Content]) -> Content:
        try:
            return model.model_validate(self.content)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise self.format.damaged(self.file, f"is wrong at {key or 'its top'}") from error

    def read_bytes(self, name: str) -> bytes:
        """One of the files that it covers, verified."""
        file = self.file.parent / name
        with self.format.reading(file):
            content = file.read_bytes()
        if Sum(len(content), checksum(content)) != self.sums.get(name):
            raise self.format.damaged(file, "fails its checksum")
        return content

    def verify(self, *names: str) -> None:
        """Read these files, or all that it covers, and compare their checksums."""
        for name in names or self.sums:
            file = self.file.parent / name
            with self.format.reading(file):
                if Sum.of(file) != self.sums.get(name):
                    raise self.format.damaged(file, "fails its checksum")
