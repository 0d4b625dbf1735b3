"""The `serve` and `services` sections of the config."""

import re
from ipaddress import ip_address
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from megatron_ernie.sequence.shapes import MediaKind
from megatron_ernie.settings import Settings


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(?:([\w.-]+)|\[([\da-fA-F:.]+)\]):(\d{1,5})", text, re.ASCII)
        if not match or not 0 < int(match[3]) < 2**16:
            raise ValueError(f"{text} is not an address. Write HOST:PORT, such as 127.0.0.1:7411.")
        return cls((match[1] or match[2]).lower(), int(match[3]))

    @property
    def pinned(self) -> Self:
        """With `localhost` spelt out, so that no name server has a say in what counts as this machine."""
        return self._replace(host="127.0.0.1") if self.host == "localhost" else self

    @property
    def is_loopback(self) -> bool:
        return _is_numeric(self.pinned.host) and ip_address(self.pinned.host).is_loopback

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _is_numeric(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


class ServeSettings(Settings):
    """One replica of a [tokenizer service](services.md). Only `ernie tokenizer serve` reads this section."""

    modality: MediaKind | None = None
    """`vision` or `audio`. It may be left out where only one of the two has a trained tokenizer."""
    device: Literal["auto", "cpu", "cuda"] | None = None
    """Unset, it is `run.device`."""
    host: str = "127.0.0.1"
    """The IP address to listen on. Any but loopback needs a token, `cert_file` and `key_file`."""
    port: int = Field(default=7411, ge=0, lt=2**16)
    """0 picks a free one."""
    token_file: str | None = Field(default=None, min_length=1)
    """A file with the token that callers must show. Unset, it is the variable ERNIE_SERVICE_TOKEN, if there is one."""
    cert_file: str | None = Field(default=None, min_length=1)
    """The replica's certificate chain, in PEM. It turns TLS on."""
    key_file: str | None = Field(default=None, min_length=1)
    """The certificate's private key, in PEM and without a password."""
    max_mib: int = Field(default=64, ge=1, le=1024)
    """The most MiB in a request, and in a batch. 64 hold 17 minutes of sound, and 256 an hour."""
    max_items: int = Field(default=64, ge=1, le=4096)
    """The most pictures, clips or sounds in a request, and in a batch."""
    max_requests: int = Field(default=64, ge=1, le=1024)
    """The most requests held at once. Further callers are told to come back."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not _is_numeric(self.address.host):
            raise ValueError(f"serve.host={self.host} is not an IP address. Give one, such as 127.0.0.1 or 0.0.0.0.")
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("TLS needs both serve.cert_file and serve.key_file. Set the other one too.")
        return self

    @property
    def address(self) -> Address:
        return Address(self.host, self.port).pinned


class ServicesSettings(Settings):
    """The [tokenizer services](services.md) that the trainer calls. A modality with none is tokenized locally."""

    vision: tuple[str, ...] = ()
    """The replicas for images and video, each as HOST:PORT."""
    audio: tuple[str, ...] = ()
    """The replicas for sound."""
    token_file: str | None = Field(default=None, min_length=1)
    """A file with the replicas' token. Unset, it is the variable ERNIE_SERVICE_TOKEN, if there is one."""
    ca_file: str | None = Field(default=None, min_length=1)
    """The certificates to trust, in PEM. It turns TLS on, which any address but loopback needs."""
    timeout: float = Field(default=120, gt=0, le=86_400)
    """Seconds that a replica has for a request, after which the request goes to another."""
    patience: float = Field(default=60, gt=0, le=86_400)
    """Seconds to wait while all replicas of a modality are gone, after which the run ends with an error."""

    @field_validator("vision", "audio", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [each.strip() for each in value.split(",")] if isinstance(value, str) else value or ()

    @field_validator("vision", "audio")
    @classmethod
    def _normalize(cls, addresses: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(str(Address.parse(each)) for each in addresses))

    @model_validator(mode="after")
    def _refuse_clear_text(self) -> Self:
        for address in (*self.vision, *self.audio):
            if self.ca_file is None and not Address.parse(address).is_loopback:
                raise ValueError(f"{address} is not loopback, so it is reached only over TLS. Set services.ca_file.")
        return self
