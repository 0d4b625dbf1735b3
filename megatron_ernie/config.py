"""Reading a YAML config with `key=value` overrides into settings, and saying plainly what is wrong with it."""

import difflib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from megatron_ernie.errors import UserError
from megatron_ernie.settings import Settings

S = TypeVar("S", bound=Settings)

MAX_BYTES = 2**24
"""Also with its aliases written out, where a value counts as at least `_LEAST_BYTES`."""
MAX_DEPTH = 32

_LEAST_BYTES = 16
_TOO_DEEP = f"is nested too deeply to be a config: the limit is {MAX_DEPTH} levels."
_SCALARS = [f"tag:yaml.org,2002:{name}" for name in ("str", "bool", "int", "float", "timestamp")]


def read_config(kind: type[S], path: Path, overrides: Sequence[str] = ()) -> S:
    values = _read_file(path)
    for override in overrides:
        values = _apply(override, values)
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        # A misspelt key is the likely cause of any other complaint.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise UserError(_explain(first, kind, path).replace("\xa0", "<no-break space>")) from error


def config_text(settings: Settings) -> str:
    """YAML with every key, which `read_config` reads back."""
    return yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


class _Loader(yaml.CSafeLoader):
    """libyaml, as a list of ten thousand shards would take PyYAML's own parser seconds."""


# A value stays text until its setting's type reads it. YAML's own guesses would make 1e-4 a string, 010 eight, and a
# folder named 1.10 or no something else.
for _tag in _SCALARS:
    _Loader.add_constructor(_tag, lambda loader, node: loader.construct_scalar(cast(yaml.ScalarNode, node)))


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        remedy = "Name a YAML file. `ernie example NAME > NAME.yaml` saves one to start from."
        raise UserError(f"the config {path} cannot be read: {error.strerror}. {remedy}") from error
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB, so it is no config. Name a YAML file.")
    values = _parse(content, str(path))
    if not isinstance(values, dict):
        state = "is empty" if values is None else "is not a config"
        raise UserError(f"{path} {state}. It should be YAML with sections such as run, data, model and train.")
    return values


def _parse(content: bytes | str, origin: str) -> Any:
    try:
        _check_shape(yaml.parse(content, _Loader), origin)
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and may meet its own limit first.
            raise UserError(f"{origin} {_TOO_DEEP}") from error
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(content, bytes) else ""
        hint = " Indent without tabs, and quote odd values." if "cannot start any token" in str(error.problem) else ""
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem}.{hint}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not YAML text. Save it as UTF-8.") from error


def _check_shape(events: Iterator[Any], origin: str) -> None:
    """Before anything is built, as a few aliases can stand for billions of values."""
    anchors: dict[str | None, tuple[float, float]] = {}

    def measure(event: Any, depth: int) -> tuple[float, float]:
        """The bytes and the levels of the value that begins with `event`."""
        if isinstance(event, yaml.AliasEvent):
            return anchors.get(event.anchor, (0, 0))
        if "\0" in (text := getattr(event, "value", "")) or event.tag not in (None, *_SCALARS):
            raise _invalid(event, "it has a tag (!) or a \\0, and no setting takes those")
        anchors[event.anchor] = 0, math.inf  # For an alias within the value itself.
        size, levels = float(max(len(text), _LEAST_BYTES)), 0.0
        for inner in _within(event, events):
            inner_size, inner_levels = measure(inner, depth + 1) if depth < MAX_DEPTH else (0, 0)
            size, levels = size + inner_size, max(levels, inner_levels + 1)
            if depth + levels > MAX_DEPTH:
                raise UserError(f"{origin} {_TOO_DEEP}")
            if size > MAX_BYTES:
                raise UserError(f"{origin} holds too much to be a config: over {MAX_BYTES >> 20} MiB, aliases counted.")
        anchors[event.anchor] = size, levels
        return size, levels

    for event in events:
        if isinstance(event, yaml.NodeEvent):
            measure(event, 0)


def _within(event: Any, events: Iterator[Any]) -> Iterator[Any]:
    """The first event of each item, key and value. Refuses a repeated key, of which PyYAML would keep the last."""
    keys = set()
    for number, inner in enumerate(events if isinstance(event, yaml.CollectionStartEvent) else ()):
        if isinstance(inner, yaml.CollectionEndEvent):
            return
        if isinstance(event, yaml.MappingStartEvent) and number % 2 == 0 and isinstance(inner, yaml.ScalarEvent):
            if inner.value in keys:
                raise _invalid(inner, f"the key {inner.value} is given twice")
            keys.add(inner.value)
        yield inner


def _invalid(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def _apply(override: str, values: dict[str, Any]) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    parts = key.strip().split(".")
    if not equals or not all(parts) or len(parts) > MAX_DEPTH:
        raise UserError(f"the override {override} is not of the form key=value, such as train.steps=100.")
    if override.encode(errors="replace").decode() != override:
        raise UserError(f"the override {override!a} is not UTF-8 text. Use a UTF-8 locale, or rename the file.")
    # Only these go through YAML, so that a path or a glob may hold any of * # : as it is.
    is_yaml = text in ("", "null") or text.startswith(("[", "{", '"', "'"))
    value = _parse(text, f"the override {override}") if is_yaml else text

    def changed(inner: Any, depth: int) -> Any:
        """A copy, as YAML anchors may share a section. A number, from 0, names an entry of a list."""
        if depth == len(parts):
            return value
        if inner is None or isinstance(inner, dict):
            return {**(inner or {}), parts[depth]: changed((inner or {}).get(parts[depth]), depth + 1)}
        if isinstance(inner, list) and parts[depth] in map(str, range(len(inner))):
            return [changed(each, depth + 1) if str(n) == parts[depth] else each for n, each in enumerate(inner)]
        whole = ".".join(parts[:depth])
        state = (
            f"is a list of {len(inner)}, numbered from 0" if isinstance(inner, list) else f"is {inner} and has no keys"
        )
        raise UserError(f"{key} cannot be set, as {whole} {state}. Override {whole} as a whole.")

    return changed(values, 0)


def _explain(error: ErrorDetails, kind: type[Settings], path: Path) -> str:
    key = ".".join(str(part) for part in error["loc"])
    if error["type"] == "extra_forbidden":
        return f"{key} is not a setting. {_suggestion(error['loc'], kind)}"
    if error["type"] == "missing" and isinstance(error["loc"][-1], int):
        return f"{key.rpartition('.')[0]} has too few values: {error['input']}."
    if error["type"] == "missing" or error["input"] is None:
        return f"{key} is not set. Add it to {path}, or pass {key}=..."
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
        return message if f"{key}." in message or not key else f"{key}: {message}"
    if error["type"] == "model_type":
        return f"{key} is a section with keys of its own, and cannot be {error['input']!s:.80}."
    if error["type"] == "tuple_type":
        return f"{key} is a list, such as [a, b], and cannot be {error['input']!s:.80}."
    return f"{key}={error['input']!s:.80} is not valid: {error['msg'].replace('Input', 'it', 1)}."


def _suggestion(location: Sequence[str | int], kind: type[Settings]) -> str:
    prefix, name = "".join(f"{part}." for part in location[:-1] if isinstance(part, str)), str(location[-1])
    known, typed = list(_keys(kind)), "".join(f"{part}." for part in location[:-1])
    inner = [key.removeprefix(prefix) for key in known if key.startswith(prefix)]
    siblings = [key for key in inner if "." not in key]
    if name in inner:
        return "In a file, write each section as its own indented block."
    close = difflib.get_close_matches(name, siblings, n=1, cutoff=0.7)
    below, elsewhere = (
        sorted((key for key in keys if key.rpartition(".")[2] == name), key=lambda key: key.count("."))
        for keys in (inner, known)
    )
    # In an entry of a list, a key that belongs to the whole config is no likely meaning.
    if guess := [typed + each for each in below + close] or elsewhere * (typed == prefix):
        return f"Did you mean {guess[0]}?"
    return f"The choices are {', '.join(typed + each for each in siblings)}."


def _keys(annotation: Any) -> Iterator[str]:
    """The dotted keys of all settings classes within a type."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield name
            yield from (f"{name}.{key}" for key in _keys(field.annotation))
    for argument in get_args(annotation):
        yield from _keys(argument)
