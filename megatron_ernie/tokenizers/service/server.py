"""One replica: a gRPC server in front of one tokenizer."""

import hmac
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from grpc import ServicerContext, StatusCode

from megatron_ernie.errors import UserError
from megatron_ernie.sequence.shapes import AudioShape, VisionShape
from megatron_ernie.tokenizers.encoder import Encoder
from megatron_ernie.tokenizers.service import wire
from megatron_ernie.tokenizers.service.batcher import Batcher, Request
from megatron_ernie.tokenizers.service.checks import check_items
from megatron_ernie.tokenizers.service.credentials import TOKEN_VARIABLE, read_token, server_credentials
from megatron_ernie.tokenizers.service.settings import Address, ServeSettings

GRACE_SECONDS = 10
SPARE_THREADS = 16
"""For Describe and for refusals, while the queue is full."""


class Server:
    """Making one checks the credentials, so that a mistake in them is reported before a tokenizer is loaded."""

    def __init__(self, settings: ServeSettings) -> None:
        self.settings = settings
        self._token = read_token(settings.token_file, "serve.token_file")
        cert, key = settings.cert_file, settings.key_file
        self._tls = server_credentials(cert, key) if cert and key else None
        if not settings.address.is_loopback and (self._token is None or self._tls is None):
            raise UserError(
                f"serve.host={settings.host} can be reached from other machines, so it needs both a token "
                f"(serve.token_file, or the variable {TOKEN_VARIABLE}) and TLS (serve.cert_file and serve.key_file)."
            )

    @contextmanager
    def serving(self, encoder: Encoder, shape: VisionShape | AudioShape) -> Iterator[Address]:
        """On leaving, new requests are refused, and those under way get `GRACE_SECONDS` to finish."""
        wire.quiet_grpc()
        threads = self.settings.max_requests + SPARE_THREADS
        options = {
            "grpc.so_reuseport": 0,  # gRPC's default lets two servers share a port, and deals the callers to both.
            "grpc.max_receive_message_length": self.settings.max_mib << 20,
            "grpc.compression_enabled_algorithms_bitset": 1,  # None but the identity.
            "grpc.http2.min_ping_interval_without_data_ms": wire.PING_MILLISECONDS // 2,
        }
        server = grpc.server(ThreadPoolExecutor(threads), options=[*options.items()], maximum_concurrent_rpcs=threads)
        address = self._bind(server)
        methods = _Methods(encoder, shape, self.settings, self._token)
        # As streams, so that a caller is checked and admitted before its message is read.
        handlers = {
            "Describe": grpc.stream_unary_rpc_method_handler(methods.describe),
            "Encode": grpc.stream_unary_rpc_method_handler(methods.encode),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, handlers)])
        server.start()
        try:
            yield address
        finally:
            server.stop(GRACE_SECONDS).wait()
            methods.batcher.close()

    def _bind(self, server: grpc.Server) -> Address:
        address = self.settings.address
        try:
            if self._tls is None:
                return address._replace(port=server.add_insecure_port(str(address)))
            return address._replace(port=server.add_secure_port(str(address), self._tls))
        except RuntimeError as error:
            raise UserError(
                f"cannot listen on {address}: the port is taken or reserved, or the address is not this machine's. "
                "Choose another serve.port, or 0 for any free one."
            ) from error


class _Methods:
    def __init__(self, encoder: Encoder, shape: VisionShape | AudioShape, settings: ServeSettings, token: str | None):
        self.shape, self.token = shape, token
        self.description = wire.Description(
            modality="vision" if isinstance(shape, VisionShape) else "audio",
            fingerprint=encoder.fingerprint(),
            max_bytes=settings.max_mib << 20,
            max_items=settings.max_items,
        )
        self.places = threading.Semaphore(settings.max_requests)
        self.batcher = Batcher(encoder, self.description.max_items, self.description.max_bytes)

    def describe(self, _: Iterator[bytes], context: ServicerContext) -> bytes:
        self._authenticate(context)
        if self.batcher.stalled:
            context.abort(StatusCode.UNAVAILABLE, "its tokenizer is still at a request that was given up")
        return self.description.model_dump_json().encode()

    def encode(self, messages: Iterator[bytes], context: ServicerContext) -> bytes:
        self._authenticate(context)
        # On every request, as a caller does not notice a restart between two of them.
        if _metadata(context, wire.FINGERPRINT_KEY) != self.description.fingerprint:
            context.abort(
                StatusCode.FAILED_PRECONDITION, f"it serves another tokenizer, {self.description.fingerprint}"
            )
        if not self.places.acquire(blocking=False):
            context.abort(StatusCode.RESOURCE_EXHAUSTED, "its queue is full")
        try:
            request = Request(wire.unpack(next(messages, b""), self.description.max_items))
            check_items(request.items, self.shape)
            if context.add_callback(request.over.set):
                self.batcher.run(request)
        except UserError as error:
            context.abort(StatusCode.INVALID_ARGUMENT, str(error))
        finally:
            self.places.release()
        if request.results is None:
            context.abort(StatusCode.INTERNAL, request.failure)
        return wire.pack(request.results or ())

    def _authenticate(self, context: ServicerContext) -> None:
        shown = _metadata(context, wire.TOKEN_KEY).encode(errors="replace")
        if self.token is not None and not hmac.compare_digest(shown, wire.bearer(self.token).encode()):
            context.abort(StatusCode.UNAUTHENTICATED, "the token is wrong or missing")


def _metadata(context: ServicerContext, key: str) -> str:
    return dict(context.invocation_metadata()).get(key, "")
