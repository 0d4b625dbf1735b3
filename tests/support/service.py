"""Replicas of a stand-in tokenizer, on loopback. As a program, this is one in a process of its own."""

import sys
import threading
import time
from contextlib import ExitStack

import numpy as np

from megatron_ernie.sequence.shapes import AudioShape, VisionShape
from megatron_ernie.tokenizers.service.client import RemoteEncoder
from megatron_ernie.tokenizers.service.server import Server
from megatron_ernie.tokenizers.service.settings import ServeSettings, ServicesSettings

AUDIO = AudioShape(levels=2, codebook_size=4)
VISION = VisionShape(stride=4, scales=(1, 2, 4), bits=(4,), cnn_width=4, vit_width=4, frames=5, fps=4)
TOKEN = "correct-horse-battery-staple"
POISON = 13.0


class Negator:
    """Notes the size of each batch, works only while `go` is set, and fails on POISON."""

    def __init__(self, name="one", seconds=0.0):
        self.name, self.seconds, self.batches = name, seconds, []
        self.go = threading.Event()
        self.go.set()

    def fingerprint(self):
        return self.name

    def encode(self, items):
        self.batches.append(len(items))
        self.go.wait()
        time.sleep(self.seconds)
        if any(item.size and item.flat[0] == POISON for item in items):
            raise RuntimeError("out of memory")
        return [-item for item in items]


class Replica:
    """A server in this process."""

    def __init__(self, encoder=None, shape=AUDIO, **settings):
        self.encoder, self._stack = encoder or Negator(), ExitStack()
        server = Server(ServeSettings(**{"port": 0} | settings))
        address = self._stack.enter_context(server.serving(self.encoder, shape))
        self.address, self.port = str(address), address.port

    def stop(self):
        self.encoder.go.set()
        self._stack.close()


def remote(*replicas, kind="audio", fingerprint="one", **settings):
    addresses = [getattr(each, "address", each) for each in replicas]
    return RemoteEncoder(kind, fingerprint, ServicesSettings(**{kind: addresses, "patience": 20} | settings))


def sounds(count, samples=100, seed=0):
    return list(np.random.default_rng(seed).uniform(-1, 1, (count, samples)).astype(np.float32))


def assert_encodes(encoder, items):
    for result, item in zip(encoder.encode(items), items, strict=True):
        np.testing.assert_array_equal(result, -item, strict=True)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


if __name__ == "__main__":

    class Announcer(Negator):
        def encode(self, items):
            print("working", flush=True)
            return super().encode(items)

    replica = Replica(Announcer(seconds=float(sys.argv[1])))
    print(replica.address, flush=True)
    sys.stdin.read()
