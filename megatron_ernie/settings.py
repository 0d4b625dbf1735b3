"""What all settings classes share. No `settings.py` imports torch, so that a mistake is reported at once."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """A frozen section of the config that refuses unknown keys. A field's docstring is its documentation."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    def flat(self) -> dict[str, Any]:
        """Every value, as JSON would hold it, by its dotted key."""
        return _flatten(self.model_dump(mode="json"))


def _flatten(values: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        inner = _flatten(value) if isinstance(value, dict) else None
        flat |= {key: value} if inner is None else {f"{key}.{name}": item for name, item in inner.items()}
    return flat
