"""What a replica and its callers agree on. Arrays travel as one safetensors file, named "0", "1" and so on."""

import os
from collections.abc import Sequence

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, PositiveInt
from safetensors import SafetensorError

from megatron_ernie.errors import UserError
from megatron_ernie.sequence.shapes import MediaKind

SERVICE = "ernie.tokenizer.v1"
TOKEN_KEY = "authorization"
FINGERPRINT_KEY = "ernie-fingerprint"
HEADER_BYTES = 256
"""The room for one array's entry in the header."""
PING_MILLISECONDS = 10_000


class Description(BaseModel, frozen=True):
    """A replica's answer to Describe, as JSON."""

    modality: MediaKind
    fingerprint: str
    max_bytes: PositiveInt
    max_items: PositiveInt


def bearer(token: str) -> str:
    return f"Bearer {token}"


def size_of(arrays: Sequence[np.ndarray]) -> int:
    """No less than the length of their message."""
    return sum(array.nbytes + HEADER_BYTES for array in arrays)


def pack(arrays: Sequence[np.ndarray]) -> bytes:
    return safetensors.numpy.save({str(index): np.asarray(array, order="C") for index, array in enumerate(arrays)})


def unpack(message: bytes, max_items: int) -> list[np.ndarray]:
    # Before it is parsed: a header may be nearly the whole message, and list a million empty arrays.
    if int.from_bytes(message[:8], "little") > max_items * HEADER_BYTES:
        raise UserError(f"the message is not a safetensors file of at most {max_items} arrays")
    try:
        arrays = safetensors.numpy.load(message)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError("the message is not a safetensors file of NumPy arrays") from error
    names = [str(index) for index in range(len(arrays))]
    if not 1 <= len(arrays) <= max_items or arrays.keys() != set(names):
        raise UserError(f"the message should hold from 1 to {max_items} arrays, named 0, 1 and so on")
    return [arrays[name] for name in names]


def quiet_grpc() -> None:
    """Its own log lines would only repeat the statuses that we report."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
