import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.bundle import Tokenizers
from megatron_ernie.tokenizers.service.connection import connect
from megatron_ernie.tokenizers.service.settings import ServicesSettings
from tests.support.service import POISON, TOKEN, VISION, Negator, assert_encodes, eventually, remote, sounds


def test_results_keep_their_order_and_bits_from_many_threads(start):
    replicas = start(max_items=3, max_requests=1), start(max_items=5)
    with remote(*replicas) as encoder, ThreadPoolExecutor(8) as callers:
        list(callers.map(lambda count: assert_encodes(encoder, sounds(count, 50 + count, count)), range(24)))
        assert_encodes(encoder, [sounds(1)[0][::-2], np.float32([])])
    assert sum(sum(each.encoder.batches) for each in replicas) == sum(range(24)) + 2


def test_a_call_is_split_evenly_and_under_the_size_bound(start):
    replicas = [start(Negator(seconds=0.05), max_mib=1) for _ in range(3)]
    with remote(*replicas) as encoder:
        assert_encodes(encoder, sounds(12))
        assert [each.encoder.batches for each in replicas] == [[4], [4], [4]]
        assert_encodes(encoder, sounds(20, 100_000))


def test_an_hour_of_sound_is_refused_with_the_limit(start):
    replica, hour = start(), np.broadcast_to(np.float32(0), 3600 * 16_000)
    with remote(replica) as encoder, pytest.raises(UserError, match=r"219\.7 MiB .* limit of 64 MiB.* serve\.max_mib"):
        encoder.encode([*sounds(2), hour])
    assert not replica.encoder.batches


def test_a_large_item_goes_to_the_replica_that_can_take_it(start):
    small, large = start(max_mib=1), start(max_mib=8)
    with remote(small, large) as encoder:
        assert_encodes(encoder, sounds(2, 1_500_000))
    assert not small.encoder.batches


def test_work_goes_where_the_least_is_outstanding(start):
    slow, quick = start(), start()
    slow.encoder.go.clear()
    with remote(slow, quick) as encoder, ThreadPoolExecutor() as callers:
        held = callers.submit(assert_encodes, encoder, sounds(1))
        eventually(lambda: slow.encoder.batches)
        for _ in range(5):
            assert_encodes(encoder, sounds(1))
        slow.encoder.go.set()
        held.result()
    assert (slow.encoder.batches, quick.encoder.batches) == ([1], [1] * 5)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_replica_that_is_killed_or_frozen_at_its_work_changes_no_result(start, blow, caplog):
    command, root = [sys.executable, "-m", "tests.support.service", "600"], Path(__file__).parents[3]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            address, survivor = process.stdout.readline().strip(), start()
            with remote(address, survivor, timeout=2) as encoder, ThreadPoolExecutor() as callers:
                stream = callers.submit(lambda: [assert_encodes(encoder, sounds(6, seed=seed)) for seed in range(10)])
                assert process.stdout.readline() == "working\n"
                process.send_signal(blow)
                stream.result()
        finally:
            process.kill()
    assert sum(survivor.encoder.batches) == 60
    assert f"{address} is set aside" in caplog.text


def test_a_hung_tokenizer_gets_no_more_work_until_it_recovers(start):
    hung, other = start(), start()
    hung.encoder.go.clear()
    with remote(hung, other, timeout=1) as encoder:
        assert_encodes(encoder, sounds(2))
        eventually(lambda: "given up" in encoder._replicas.all[0].problem)
        hung.encoder.go.set()
        eventually(lambda: assert_encodes(encoder, sounds(2)) or len(hung.encoder.batches) > 1)


def test_a_call_waits_for_a_replica_to_return(start, caplog):
    replica = start()
    with remote(replica) as encoder, ThreadPoolExecutor() as callers:
        replica.stop()
        call = callers.submit(assert_encodes, encoder, sounds(3))
        eventually(lambda: "set aside" in caplog.text)
        start(port=replica.port)
        call.result()


def test_a_replica_that_returns_with_another_tokenizer_is_never_used(start):
    replica = start()
    with remote(replica, patience=2) as encoder:
        replica.stop()
        impostor = start(Negator("two"), port=replica.port)
        with pytest.raises(UserError, match="serves another tokenizer: audio two, where this run has audio one"):
            encoder.encode(sounds(1))
    assert not impostor.encoder.batches


def test_losing_every_replica_is_one_clear_error(start):
    replicas = start(), start()
    complaint = rf"no replica of services.audio has been usable for 0.3 s \({replicas[0].address}: .*{replicas[1].port}"
    with remote(*replicas, patience=0.3) as encoder:
        for replica in replicas:
            replica.stop()
        with pytest.raises(UserError, match=complaint):
            encoder.encode(sounds(1000))


def test_one_replica_is_enough_to_start(start, caplog):
    late, present = start(), start()
    late.stop()
    with remote(late, present) as encoder:
        assert_encodes(encoder, sounds(4))
        assert f"waiting for the audio service at {late.address}" in caplog.text
        joined = start(port=late.port)
        eventually(lambda: assert_encodes(encoder, sounds(2)) or joined.encoder.batches)


def test_a_request_that_cannot_succeed_ends_in_its_cause_and_spares_the_next(start):
    with remote(start(), start()) as encoder:
        with pytest.raises(UserError, match=r"in 3 tries .*RuntimeError: out of memory"):
            encoder.encode([np.float32([POISON])])
        with pytest.raises(UserError, match=re.escape("item 0 is float64 [3], but sound is float32")):
            encoder.encode([np.zeros(3)])
        assert_encodes(encoder, sounds(2))


def test_closing_ends_a_call_that_is_waiting(start):
    replica = start()
    replica.encoder.go.clear()
    with ThreadPoolExecutor() as callers, remote(replica) as encoder:
        call = callers.submit(encoder.encode, sounds(1))
        eventually(lambda: replica.encoder.batches)
    assert "is closed" in str(call.exception())


def test_a_misconfigured_replica_is_refused_at_the_start(start, token_file):
    for wrong, complaint in [
        (start(Negator("two")), "serves another tokenizer: audio two"),
        (start(shape=VISION), "serves another tokenizer: vision one"),
        (start(token_file=token_file), "the token is wrong or missing"),
    ]:
        with pytest.raises(UserError, match=f"names {wrong.address}, but .*{complaint}"), remote(start(), wrong):
            pass


@pytest.mark.parametrize(("host", "named"), [("127.0.0.1", "IP:127.0.0.1"), ("localhost", "DNS:localhost")])
def test_tls_with_a_token(start, certify, token_file, monkeypatch, host, named):
    tls = certify(hosts=named)
    address = f"{host}:{start(token_file=token_file, **tls).port}"
    monkeypatch.setenv("ERNIE_SERVICE_TOKEN", TOKEN.upper())
    with pytest.raises(UserError, match="token is wrong"), remote(address, ca_file=tls["cert_file"]):
        pass
    Path(token_file).write_text(TOKEN + "\r\n", encoding="utf-8-sig")
    with remote(address, ca_file=tls["cert_file"], token_file=token_file) as encoder:
        assert_encodes(encoder, sounds(3))


def test_a_replica_that_cannot_prove_itself_is_not_used(start, certify):
    trusted = certify("trusted", "DNS:elsewhere.invalid")
    for shown in (certify("stranger"), trusted, {}):
        with (
            pytest.raises(UserError, match=r"no replica .*(?i:ssl|tls|verification)"),
            remote(start(**shown), ca_file=trusted["cert_file"], patience=0.1),
        ):
            pass


@pytest.mark.parametrize("address", ["192.0.2.1:1", "node.invalid:1", "localhost.invalid:1", "0.0.0.0:1", "[::]:1"])
def test_nothing_is_sent_in_clear_beyond_loopback(address):
    with pytest.raises(ValueError, match="only over TLS"):
        ServicesSettings(audio=["127.0.0.1:1", address])


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:0", "http://127.0.0.1:1", "unix:socket", "::1:80"])
def test_an_address_is_a_host_and_a_port(address):
    with pytest.raises(ValueError, match="Write HOST:PORT"):
        ServicesSettings(vision=address)


def test_a_proxy_in_the_environment_is_not_used(start, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        with remote(start(), patience=1) as encoder:
            assert_encodes(encoder, sounds(1))
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_a_modality_without_a_service_is_tokenized_locally(start):
    replica, local = start(), Tokenizers(None, vision=Negator(), audio=Negator())
    with connect(ServicesSettings(audio=replica.address), local) as encoders:
        assert_encodes(encoders["audio"], sounds(1))
        assert encoders["vision"] is local.vision
    assert (replica.encoder.batches, local.audio.batches) == ([1], [])
