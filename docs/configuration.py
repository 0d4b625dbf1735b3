"""Prints configuration.md from the settings classes: python docs/configuration.py > docs/configuration.md"""

import inspect
import json
from collections.abc import Iterator
from typing import get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from megatron_ernie.data.curation.settings import PrepareConfig
from megatron_ernie.rl.settings import RLConfig

INTRODUCTION = """# Configuration

Every key of an [`ernie train`](training.md) config. [`ernie rl`](post-training.md#reinforcement-learning) adds the
sections `rl` and `sft`, and [`ernie data prepare`](preparing.md) has `prepare`. Any other key is refused.
`docs/configuration.py` writes this page from the settings classes."""


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default_factory else f"`{json.dumps(to_jsonable_python(field.default))}`".replace('"', "")


def rows(settings: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in settings.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, BaseModel):
            yield from rows(field.annotation, f"{prefix}{name}.")
        elif not field.exclude:
            yield f"| `{prefix}{name}` | {default(field)} | {' '.join((field.description or '').split())} |"


def page() -> str:
    parts = [INTRODUCTION]
    for name, field in (RLConfig.model_fields | {"prepare": PrepareConfig.model_fields["prepare"]}).items():
        section, *is_list = get_args(field.annotation) or [field.annotation]
        table = [
            "| key | default | meaning |",
            "| --- | --- | --- |",
            *rows(section, name + (".N." if is_list else ".")),
        ]
        parts += [f"## {name}", section.__doc__ or "", "\n".join(table)]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(page())
