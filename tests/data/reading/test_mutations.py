"""Seeded mutations of valid files. The outcome is a result that is right, or a message."""

import struct
from random import Random

import numpy as np
import pytest

from megatron_ernie.data.inspection import inspect_files
from megatron_ernie.data.reading.megatron import MegatronPair
from megatron_ernie.errors import DamagedRecordError, UserError
from megatron_ernie.media.write import image_bytes, sound_bytes, video_bytes

EXTREMES = [0, 1, 2, 3, -1, -2, 2**31 - 1, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63)]


def mutated(content, random):
    content = bytearray(content)
    for _ in range(random.choice([1, 1, 2, 4])):
        at, width = random.randrange(len(content)), random.choice([1, 4, 8])
        value = random.choice([*EXTREMES, content[at] + 1, content[at] - 1, random.getrandbits(64)])
        content[at : at + width] = (value % 256**width).to_bytes(width, random.choice(["little", "big"]))
    return bytes(content[: random.randrange(1, len(content))] if random.random() < 0.1 else content)


def random_index(random):
    """An index in which a few whole numbers may be wrong, and the size of the .bin that its last sequence needs."""
    code, width = random.choice([(1, 1), (8, 2), (4, 4), (5, 8)])
    lengths = [random.randrange(4) for _ in range(random.randint(1, 6))]
    pointers = [width * sum(lengths[:number]) for number in range(len(lengths))]
    bounds = [0, *sorted(random.choices(range(len(lengths) + 1), k=random.randrange(4))), len(lengths)]
    for table in random.choices([lengths, pointers, bounds], k=random.randrange(3)):
        table[random.randrange(len(table))] = random.choice(EXTREMES[:8] if table is lengths else EXTREMES)
    layout = f"<9sQBQQ{len(lengths)}i{len(lengths) + len(bounds)}q"
    index = struct.pack(layout, b"MMIDIDX", 1, code, len(lengths), len(bounds), *lengths, *pointers, *bounds)
    return mutated(index, random) if random.random() < 0.3 else index, (pointers[-1] + width * lengths[-1]) % 256


def test_an_index_is_refused_or_its_documents_tile_the_tokens(tmp_path, monkeypatch, rounds=1500):
    monkeypatch.setattr("megatron_ernie.data.reading.megatron._CHUNK", 2)
    random, accepted = Random(0), 0
    for _ in range(rounds):
        index, size = random_index(random)
        (tmp_path / "a.idx").write_bytes(index)
        (tmp_path / "a.bin").write_bytes(bytes(size))
        try:
            pair = MegatronPair(tmp_path / "a.idx")
            tokens = sum(map(len, pair.tokens()))
            starts, lengths = map(np.concatenate, zip(*pair.documents(), strict=True))
        except UserError:
            continue
        assert [*starts, tokens] == [0, *lengths.cumsum()] and lengths.min() > 0
        accepted += 1
    assert rounds / 10 < accepted < rounds / 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".gif", ".mp4", ".wav", ".flac", ".mp3"])
def test_a_media_file_is_decoded_or_is_a_damaged_record(tmp_path, suffix, rounds=30):
    clip = np.random.default_rng(0).integers(0, 2, (3, 16, 16, 3), np.uint8) * 99
    if suffix in (".wav", ".flac", ".mp3"):
        content = sound_bytes(np.sin(np.arange(400)), suffix)
    else:
        content = video_bytes(clip, 10, suffix) if suffix in (".gif", ".mp4") else image_bytes(clip[0], suffix)
    random, flaws = Random(0), []
    for number in range(rounds):
        (tmp_path / f"{number}{suffix}").write_bytes(mutated(content, random))
    findings = list(inspect_files(str(tmp_path), "text", flaws.append))
    assert len(findings) + len(flaws) == rounds
    assert {type(flaw) for flaw in flaws} == {DamagedRecordError}
