"""What all settings classes share. No `settings.py` imports torch, so that a mistake is reported at once."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """A frozen section of the config that refuses unknown keys. A field's docstring is its documentation."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)
