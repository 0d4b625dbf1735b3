import numpy as np
import pytest

from megatron_ernie.errors import DamagedRecordError, UserError
from megatron_ernie.media.file import MediaFile
from megatron_ernie.training.fitting.pool import Pool

FILES = [(number, None) for number in range(10)]


class Decoder:
    def __init__(self, damaged=()):
        self.calls, self.damaged = 0, damaged

    def __call__(self, file, header, variant):
        self.calls += 1
        if file in self.damaged:
            raise DamagedRecordError(f"file {file} is cut short.")
        return np.array([file, variant or 0], np.uint64)


def epochs(pool, count):
    return np.array([pool[sample] for sample in range(count * len(pool))]).reshape(count, len(pool), 2)


def test_each_epoch_has_every_file_once_in_an_order_of_its_own():
    orders = [order.tolist() for seed in (0, 1) for order in epochs(Pool(FILES, Decoder(), seed), 3)[..., 0]]
    assert all(sorted(order) == list(range(10)) for order in orders)
    assert len(set(map(tuple, orders))) == 6


def test_small_set_is_decoded_once_for_each_variant():
    decode = Decoder()
    assert len(np.unique(epochs(Pool(FILES, decode, variants=3), 9)[..., 1])) == decode.calls == 30


def test_cache_is_bounded_and_changes_no_item():
    decode = Decoder()
    assert np.array_equal(epochs(Pool(FILES, decode, cache_bytes=4 * 16), 2), epochs(Pool(FILES, Decoder()), 2))
    assert decode.calls == 10 + 6


def test_loading_ahead_changes_no_item():
    batches = Pool(FILES, Decoder(), variants=2).batches(range(start, start + 10) for start in range(0, 80, 10))
    assert np.array_equal(list(batches), epochs(Pool(FILES, Decoder(), variants=2), 8))


def test_damaged_file_is_named_once_and_replaced(caplog):
    assert sorted(epochs(Pool(FILES, Decoder({9})), 2)[1, :, 0]) == [0, *range(9)]
    assert caplog.messages == ["file 9 is cut short. Another file takes its place."]
    with pytest.raises(UserError, match="is cut short"):
        Pool(FILES, Decoder(range(10)))[0]


def test_damaged_file_with_many_places_is_named_once_and_replaced(caplog):
    assert set(epochs(Pool([FILES[0], *[FILES[1]] * 40], Decoder({1})), 1)[0, :, 0]) == {0}
    assert len(caplog.messages) == 1


def test_a_failing_disk_is_not_taken_for_a_damaged_file():
    def decode(file, header, variant):
        if file == 9:
            raise UserError("Cannot read file 9: Input/output error.")
        return np.zeros(2)

    with pytest.raises(UserError, match="Input/output error"):
        epochs(Pool(FILES, decode), 1)


def test_fingerprint_follows_content_and_not_place(tmp_path):
    for name, content in {"a": b"one", "b": b"two", "archive": b"..one.."}.items():
        (tmp_path / name).write_bytes(content)
    files = MediaFile(tmp_path / "a"), MediaFile(tmp_path / "archive", 2, 3, "a"), MediaFile(tmp_path / "b")
    plain, member, other = (Pool([(file, None)], Decoder()).fingerprint() for file in files)
    assert plain == member != other
