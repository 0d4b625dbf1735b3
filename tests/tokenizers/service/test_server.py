import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import safetensors.numpy
from grpc import StatusCode

from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.service.batcher import Batcher, Request
from megatron_ernie.tokenizers.service.checks import check_items
from megatron_ernie.tokenizers.service.server import Server
from megatron_ernie.tokenizers.service.settings import ServeSettings
from tests.support.service import AUDIO, POISON, TOKEN, VISION, Negator, eventually, sounds


def message(*arrays):
    return safetensors.numpy.save({str(index): array for index, array in enumerate(arrays)})


def with_header(entry, data):
    header = json.dumps({"0": entry}).encode()
    return len(header).to_bytes(8, "little") + header + data


def call(replica, body, method="Encode", metadata=(("ernie-fingerprint", "one"),), **options):
    """The status and the answer, through plain gRPC."""
    with grpc.insecure_channel(replica.address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            answer = channel.unary_unary(f"/ernie.tokenizer.v1/{method}")(body, metadata=metadata, **options)
        except grpc.RpcError as error:
            return error.code(), error.details()
    return StatusCode.OK, answer


def pixels(*shape, dtype=np.uint8):
    return np.ones(shape, dtype)


BAD = {
    "nothing": (AUDIO, b""),
    "a path": (AUDIO, b"sounds/a.wav"),
    "a pickle": (AUDIO, pickle.dumps(sounds(1))),
    "cut short": (AUDIO, message(*sounds(1))[:-1]),
    "no arrays": (AUDIO, message()),
    "misnamed": (AUDIO, safetensors.numpy.save({"1": sounds(1)[0]})),
    "too many": (AUDIO, message(*sounds(5))),
    "far too many": (AUDIO, message(*sounds(500, 0))),
    "bf16": (AUDIO, with_header({"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}, b"ab")),
    "a false shape": (AUDIO, with_header({"dtype": "F32", "shape": [2**40], "data_offsets": [0, 4]}, b"abcd")),
    "a vast empty one": (AUDIO, with_header({"dtype": "F32", "shape": [0, 2**63], "data_offsets": [0, 0]}, b"")),
    "fp64": (AUDIO, message(np.zeros(4))),
    "stereo": (AUDIO, message(np.zeros((4, 2), np.float32))),
    "nan": (AUDIO, message(*sounds(1), np.float32([0, np.nan]))),
    "floats": (VISION, message(pixels(1, 8, 8, 3, dtype=np.float32))),
    "no frames": (VISION, message(pixels(8, 8, 3))),
    "alpha": (VISION, message(pixels(1, 8, 8, 4))),
    "no pixels": (VISION, message(pixels(1, 0, 8, 3))),
    "2 frames": (VISION, message(pixels(2, 8, 8, 3))),
    "9 frames": (VISION, message(pixels(9, 8, 8, 3))),
    "off the stride": (VISION, message(pixels(1, 8, 6, 3))),
    "a huge picture": (VISION, message(pixels(1, 64, 64, 3))),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_request_is_refused_before_the_tokenizer_and_the_next_is_served(start, name):
    shape, body = BAD[name]
    replica = start(shape=shape, max_items=4, max_requests=1)
    assert call(replica, body)[0] == StatusCode.INVALID_ARGUMENT
    assert not replica.encoder.batches
    good = sounds(1)[0] if shape is AUDIO else pixels(5, 8, 16, 3)
    assert call(replica, message(good)) == (StatusCode.OK, message(-good))


def test_a_picture_of_any_aspect_ratio_is_taken():
    for side in (1, 2, 3, 4, 7, 16):
        shape = VISION.model_copy(update={"stride": 1, "scales": (side,)})
        grids = {shape.latent_grid(100, width) for width in (*range(1, 3000), 10**5, 10**7)}
        check_items([pixels(1, *grid, 3) for grid in grids], shape)


def test_an_oversized_request_is_refused_compressed_or_not(start):
    replica, body = start(max_mib=1, max_requests=1), message(np.zeros(2**18, np.float32))
    assert call(replica, body)[0] == StatusCode.RESOURCE_EXHAUSTED
    assert call(replica, body, compression=grpc.Compression.Gzip)[0] != StatusCode.OK
    assert not replica.encoder.batches
    eventually(lambda: call(replica, message(*sounds(1)))[0] == StatusCode.OK)


def test_a_full_queue_refuses_and_a_caller_that_gives_up_frees_its_place(start):
    replica, body = start(max_requests=2), message(*sounds(1))
    replica.encoder.go.clear()
    with ThreadPoolExecutor() as callers:
        first = callers.submit(call, replica, body)
        eventually(lambda: replica.encoder.batches)
        assert call(replica, body, timeout=0.2)[0] == StatusCode.DEADLINE_EXCEEDED
        waiting = []

        def refused():
            waiting.append(callers.submit(call, replica, body))
            return len(waiting) > 2 and sum(not each.done() for each in waiting[:-1]) == 1 and waiting[-2].done()

        eventually(refused)
        assert waiting[-1].result() == (StatusCode.RESOURCE_EXHAUSTED, "its queue is full")
        assert call(replica, b"", "Describe")[0] == StatusCode.OK
        replica.encoder.go.set()
    assert [each.result()[0] for each in (first, *waiting)].count(StatusCode.OK) == 2
    assert replica.encoder.batches == [1, 1]


@pytest.mark.parametrize(
    ("max_items", "max_bytes", "poisoned", "batches"),
    [
        (64, 2**20, None, [2, 8]),
        (5, 2**20, None, [2, 4, 4]),
        (64, 4000, None, [2, 6, 2]),
        (64, 2**20, 2, [2, 8, *[2] * 4]),
    ],
)
def test_waiting_requests_share_a_bounded_batch_and_a_failure_reaches_only_its_own(
    max_items, max_bytes, poisoned, batches
):
    encoder, requests = Negator(), [Request(sounds(2, seed=seed)) for seed in range(5)]
    if poisoned:
        requests[poisoned].items[1][0] = POISON
    encoder.go.clear()
    batcher = Batcher(encoder, max_items, max_bytes)
    with ThreadPoolExecutor(5) as callers:
        callers.submit(batcher.run, requests[0])
        eventually(lambda: encoder.batches)
        callers.map(batcher.run, requests[1:])
        eventually(lambda: len(batcher._waiting) == 4)
        encoder.go.set()
    batcher.close()
    assert encoder.batches == batches
    for number, request in enumerate(requests):
        if number == poisoned:
            assert request.results is None and "out of memory" in request.failure
        else:
            np.testing.assert_array_equal(request.results, -np.stack(request.items))


def test_stopping_finishes_the_requests_under_way(start):
    replica, sound = start(Negator(seconds=0.3)), sounds(1)[0]
    with ThreadPoolExecutor() as callers:
        answer = callers.submit(call, replica, message(sound))
        eventually(lambda: replica.encoder.batches)
        replica.stop()
    assert answer.result() == (StatusCode.OK, message(-sound))


@pytest.mark.parametrize("method", ["Describe", "Encode"])
def test_only_the_whole_token_is_admitted(start, token_file, method):
    replica = start(token_file=token_file)
    for shown in (None, "", TOKEN[:-1], TOKEN + "x", TOKEN):
        metadata = [("ernie-fingerprint", "one"), *([] if shown is None else [("authorization", f"Bearer {shown}")])]
        status, _ = call(replica, message(*sounds(1)), method, metadata)
        assert status == (StatusCode.OK if shown == TOKEN else StatusCode.UNAUTHENTICATED)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_any_host_but_loopback_needs_both_a_token_and_tls(host, token_file, certify):
    """Making a Server opens no socket."""
    token, tls = {"token_file": token_file}, certify()
    for given in ({}, token, tls):
        with pytest.raises(UserError, match="needs both a token"):
            Server(ServeSettings(host=host, **given))
    Server(ServeSettings(host=host, **token, **tls))


def test_a_taken_port_is_never_shared(start):
    first = start()
    assert first.address.startswith("127.0.0.1:")
    with pytest.raises(UserError, match=f"cannot listen on {first.address}"):
        start(port=first.port)


def test_bad_credentials_are_named_and_never_quoted(tmp_path, certify, monkeypatch):
    (tmp_path / "short").write_text("hunter2")
    for settings, complaint in [
        ({"token_file": str(tmp_path / "short")}, "holds no token"),
        ({"token_file": "hunter2"}, "the file that serve.token_file names cannot be read"),
        (certify("a") | {"key_file": certify("b")["key_file"]}, "are not a certificate and its key"),
    ]:
        with pytest.raises(UserError, match=complaint) as refusal:
            Server(ServeSettings(**settings))
        assert "hunter2" not in str(refusal.value)
    monkeypatch.setenv("ERNIE_SERVICE_TOKEN", "")
    with pytest.raises(UserError, match="ERNIE_SERVICE_TOKEN holds no token"):
        Server(ServeSettings())
