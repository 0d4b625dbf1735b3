"""What all settings classes share. No `settings.py` imports torch, so that a mistake is reported at once."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, field_validator

from megatron_ernie.files import user_path

UserPath = Annotated[Path, AfterValidator(user_path)]


def as_list(value: Any) -> Any:
    """For a key that holds a list, and may also be given one entry or null."""
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


class Settings(BaseModel):
    """A frozen section of the config that refuses unknown keys. A field's docstring is its documentation."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _read_powers_of_ten(cls, value: Any, info: ValidationInfo) -> Any:
        """Lets a count be written as 250e9."""
        return _read_powers(value) if _holds_int(cls.model_fields[str(info.field_name)].annotation) else value

    def flat(self) -> dict[str, Any]:
        """Every value, as JSON would hold it, by its dotted key."""
        flat: dict[str, Any] = {}
        for key, value in self.model_dump(mode="json").items():
            if isinstance(section := getattr(self, key), Settings):
                flat |= {f"{key}.{name}": item for name, item in section.flat().items()}
            else:
                flat[key] = value
        return flat


def _read_powers(value: Any) -> Any:
    if isinstance(value, list):
        return [_read_powers(each) for each in value]
    return Decimal(value) if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d\d?", value) else value


def _holds_int(annotation: Any) -> bool:
    return annotation is int or any(map(_holds_int, get_args(annotation)))
