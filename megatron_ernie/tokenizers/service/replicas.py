"""A caller's view of one modality's replicas: which are up, and how much work each has."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from grpc import StatusCode
from pydantic import ValidationError

from megatron_ernie.errors import UserError
from megatron_ernie.sequence.shapes import MediaKind
from megatron_ernie.tokenizers.service import wire
from megatron_ernie.tokenizers.service.credentials import TOKEN_VARIABLE, channel_credentials, read_token
from megatron_ernie.tokenizers.service.settings import Address, ServicesSettings

log = logging.getLogger(__name__)

ATTEMPTS = 3
"""How often one request may fail on one replica. Without it, a request that fails everywhere would circle for ever."""
PROBE_SECONDS = 10
PAUSE_SECONDS = 0.1
"""Between probes. It doubles, up to 32 times this, while a replica fails requests without answering one."""
OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.max_receive_message_length": -1,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # A machine that vanishes closes no connection.
    "grpc.keepalive_time_ms": wire.PING_MILLISECONDS,
    "grpc.keepalive_timeout_ms": 2 * wire.PING_MILLISECONDS,
    "grpc.http2.ping_timeout_ms": 2 * wire.PING_MILLISECONDS,
    "grpc.http2.max_pings_without_data": 0,
}


class Replica:
    def __init__(self, address: Address, tls: grpc.ChannelCredentials | None) -> None:
        self.address = address
        # With the scheme, a host named like another of gRPC's schemes is still a host.
        target, options = f"dns:///{address.pinned}", [*OPTIONS.items(), ("grpc.default_authority", str(address))]
        self.channel = grpc.secure_channel(target, tls, options) if tls else grpc.insecure_channel(target, options)
        self.describe = self.channel.unary_unary(f"/{wire.SERVICE}/Describe")
        self.encode = self.channel.unary_unary(f"/{wire.SERVICE}/Encode")
        self.description: wire.Description | None = None
        """The last that was accepted."""
        self.lost_at: float | None = time.monotonic()
        """None while it is up."""
        self.problem = ""
        self.misconfigured = False
        self.strikes = self.outstanding = self.sent = 0

    def takes(self, count: int, size: int) -> bool:
        return self.description is None or (count <= self.description.max_items and size <= self.description.max_bytes)


class Replicas:
    """A replica that fails is set aside, and a thread of its own asks it to describe itself until it does so again."""

    def __init__(self, kind: MediaKind, fingerprint: str, settings: ServicesSettings) -> None:
        self.kind, self.fingerprint, self.settings = kind, fingerprint, settings
        token = read_token(settings.token_file, "services.token_file")
        tls = channel_credentials(settings.ca_file) if settings.ca_file else None
        self.metadata = [
            (wire.FINGERPRINT_KEY, fingerprint),
            *([(wire.TOKEN_KEY, wire.bearer(token))] if token else []),
        ]
        wire.quiet_grpc()
        self.all = [Replica(Address.parse(address), tls) for address in getattr(settings, kind)]
        self._changed = threading.Condition()
        self._closed = False
        self._watchers = [threading.Thread(target=self._watch, args=(each,), daemon=True) for each in self.all]
        for watcher in self._watchers:
            watcher.start()

    def wait_until_ready(self) -> None:
        """One replica is enough to start with, but one that answers wrongly is a mistake to mend now."""
        with self._changed:
            self._changed.wait_for(lambda: all(each.description or each.problem for each in self.all))
            self._refuse_misconfigured()
            for replica in self.all:
                if replica.lost_at is not None:
                    log.warning("waiting for the %s service at %s: %s", self.kind, replica.address, replica.problem)
            self._wait_for(self.all)

    @contextmanager
    def lease(self, count: int, size: int, failures: Counter[Replica]) -> Iterator[Replica]:
        """The replica with the fewest bytes outstanding, for a request of `count` items that has had `failures`."""
        with self._changed:
            able = [each for each in self.all if each.takes(count, size)]
            if not able:
                most = max(each.description.max_bytes for each in self.all if each.description)
                raise self.too_large(size, most)
            up = self._wait_for([each for each in able if failures[each] < ATTEMPTS])
            replica = min(up, key=lambda each: (failures[each], each.outstanding, each.sent))
            replica.outstanding += size
            replica.sent += size
        try:
            yield replica
        finally:
            with self._changed:
                replica.outstanding -= size

    def too_large(self, size: int, most: int) -> UserError:
        return UserError(
            f"{size / 2**20:.1f} MiB of {self.kind} in one piece exceed its service's limit of {most >> 20} MiB. "
            "Start the replicas with a higher serve.max_mib, or cut the file into shorter ones."
        )

    def set_aside(self, replica: Replica, problem: str, busy: bool = False) -> None:
        with self._changed:
            if replica.lost_at is None and not self._closed:
                replica.lost_at, replica.problem = time.monotonic(), problem
                self._changed.notify_all()
                if not busy:
                    replica.strikes += 1
                    log.warning("the %s service at %s is set aside: %s", self.kind, replica.address, problem)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for replica, watcher in zip(self.all, self._watchers, strict=True):
            replica.channel.close()
            watcher.join()

    def _wait_for(self, candidates: list[Replica]) -> list[Replica]:
        """Those of them that are up, as soon as one is."""
        while not self._closed:
            if up := [each for each in candidates if each.lost_at is None]:
                return up
            left = max(
                (each.lost_at or 0) + self.settings.patience - time.monotonic() for each in candidates or self.all
            )
            if left <= 0 or not candidates:
                raise self._gone(waited=bool(candidates))
            self._changed.wait(left)
        raise RuntimeError(f"the connection to the {self.kind} service is closed")

    def _gone(self, waited: bool) -> UserError:
        what = f"has been usable for {self.settings.patience:g} s" if waited else f"did a request in {ATTEMPTS} tries"
        problems = "; ".join(f"{each.address}: {each.problem or 'its limits are too low'}" for each in self.all)
        return UserError(
            f"no replica of services.{self.kind} {what} ({problems}). Start one with `ernie tokenizer serve`, "
            f"or remove services.{self.kind} to tokenize locally. Then run the same command again."
        )

    def _refuse_misconfigured(self) -> None:
        if replica := next((each for each in self.all if each.misconfigured), None):
            raise UserError(f"services.{self.kind} names {replica.address}, but {replica.problem}.")

    def _watch(self, replica: Replica) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or replica.lost_at is not None)
                pause = PAUSE_SECONDS * 2 ** min(replica.strikes, 5) if replica.problem else 0
                if self._changed.wait_for(lambda: self._closed, min(pause, self.settings.patience / 4)):
                    return
                timeout = min(self.settings.timeout, PROBE_SECONDS)
                probe = replica.describe.future(b"", timeout=timeout, metadata=self.metadata)
            answer = probe.exception() or probe.result()
            with self._changed:
                self._judge(replica, answer)
                self._changed.notify_all()

    def _judge(self, replica: Replica, answer: bytes | grpc.RpcError) -> None:
        if isinstance(answer, grpc.RpcError):
            replica.problem = explain(answer)
            replica.misconfigured = answer.code() in (StatusCode.UNAUTHENTICATED, StatusCode.UNIMPLEMENTED)
            return
        try:
            description = wire.Description.model_validate_json(answer)
        except ValidationError:
            replica.problem, replica.misconfigured = "its answer is not a tokenizer service's", True
            return
        replica.misconfigured = (description.modality, description.fingerprint) != (self.kind, self.fingerprint)
        if replica.misconfigured:
            replica.problem = (
                f"it serves another tokenizer: {description.modality} {description.fingerprint}, where this run has "
                f"{self.kind} {self.fingerprint}. Start it with this run's config and serve.modality={self.kind}"
            )
        else:
            replica.description, replica.lost_at = description, None


def explain(error: grpc.RpcError) -> str:
    match error.code():
        case StatusCode.DEADLINE_EXCEEDED:
            return "it did not answer in time (see services.timeout)"
        case StatusCode.UNAUTHENTICATED:
            return (
                f"the token is wrong or missing. Give its own in services.token_file or the variable {TOKEN_VARIABLE}"
            )
        case StatusCode.UNIMPLEMENTED:
            return "it is not a tokenizer service of this version of megatron-ernie"
    return " ".join(str(error.details()).rpartition("last error: ")[2].split())[:300]
