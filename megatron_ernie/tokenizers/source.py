"""What the settings of all tokenizers share: each either names a trained one or says how to train one."""

from typing import Any, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from megatron_ernie.settings import Settings


class TokenizerSource(Settings):
    path: str | None = Field(default=None, min_length=1)
    """The folder of a trained one. Unset, one is trained."""

    @property
    def _inapplicable(self) -> frozenset[str]:
        return frozenset() if self.path is None else frozenset(type(self).model_fields) - {"path"}

    @model_validator(mode="before")
    @classmethod
    def _read_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _refuse_inapplicable(self) -> Self:
        keys = " and ".join(sorted(self._inapplicable & self.model_fields_set))
        if keys and self.path is None:
            raise ValueError(f"only a Hugging Face tokenizer takes {keys}. Name one in `path`, or remove {keys}.")
        if keys:
            raise ValueError(f"{self.path} is already trained, so {keys} cannot apply. Remove {keys}, or `path`.")
        return self

    @model_serializer(mode="wrap")
    def _omit_inapplicable(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # Otherwise a written config would be refused when it is read back.
        return {key: value for key, value in serialize(self).items() if key not in self._inapplicable}
