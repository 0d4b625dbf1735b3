"""Where a trainer's media are tokenized."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from megatron_ernie.sequence.shapes import MEDIA_KINDS, MediaKind
from megatron_ernie.tokenizers.bundle import Tokenizers
from megatron_ernie.tokenizers.encoder import Encoder
from megatron_ernie.tokenizers.service.settings import ServicesSettings

log = logging.getLogger(__name__)


@contextmanager
def connect(settings: ServicesSettings, tokenizers: Tokenizers) -> Iterator[Mapping[MediaKind, Encoder]]:
    """An encoder for each of the run's media tokenizers: its service if `settings` names one, and else itself.

    gRPC does not survive a fork, so use the encoders from threads of this process.
    """
    encoders: dict[MediaKind, Encoder] = {**tokenizers.media()}
    with ExitStack() as stack:
        for kind in (kind for kind in MEDIA_KINDS if getattr(settings, kind)):
            from megatron_ernie.tokenizers.service.client import RemoteEncoder  # Only now is gRPC needed.

            if kind in encoders:
                encoders[kind] = stack.enter_context(RemoteEncoder(kind, encoders[kind].fingerprint(), settings))
            else:
                log.warning("services.%s is not used, as this run has no %s tokenizer", kind, kind)
        yield encoders
