from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_ernie.sequence.batch import Batch
from megatron_ernie.sequence.document import Spoken
from megatron_ernie.sequence.layout import lay_out
from tests.support.documents import codes, drawn, media_batch, media_config, seen, text


@pytest.fixture
def random():
    return np.random.default_rng(0)


def visible(batch):
    """[queries, keys] of the first sequence."""
    queries, (start, end) = torch.arange(batch.tokens.shape[1])[:, None, None], batch.intervals[0].unbind(-1)
    return ((start <= queries) & (queries < end)).any(-1)


@pytest.mark.parametrize(("window", "hidden"), [(1, set()), (2, {0}), (1, {1, 3}), (9, {2})])
def test_the_mask_follows_the_rules_row_by_row(random, window, hidden):
    video = replace(drawn(random, frames=4, grid=(3, 3), closed=True), window=window, hidden=frozenset(hidden))
    first = [text(random, length=2), seen(random, frames=5), video, text(random, length=1), Spoken(codes(random, 2))]
    batch = lay_out([[first, [drawn(random), text(random, length=1)]]], 140)

    # Each row as its document, the group that sees itself, and its frame if it is in a generated video.
    sizes = [1, 1, 1, 4, 4, *[1, 4, 9, 9] * 4, 1, 1, 1, 1, 1]
    frames = [None] * 5 + [frame for frame in range(4) for _ in range(4)] + [None] * 5
    rows = [(0, group, frames[group]) for group, size in enumerate(sizes) for _ in range(size)]
    rows += [(1, group, None) for group, size in enumerate([1, 4, 9, 1, 1]) for _ in range(size)]
    expected = torch.zeros(140, 140, dtype=torch.bool)
    for i, (document, group, frame) in enumerate(rows):
        for j, (key_document, key_group, key_frame) in enumerate(rows):
            across = None not in (frame, key_frame) and frame != key_frame
            blocked = across and (frame - key_frame > window or key_frame in hidden)
            expected[i, j] = document == key_document and key_group <= group and not blocked
    assert torch.equal(visible(batch), expected)
    assert batch.real.sum() == len(rows)


def test_the_centres_of_all_scales_align(random):
    batch = lay_out([[[text(random, length=2), drawn(random, frames=2, grid=(2, 4), closed=True), text(random)]]], 60)
    expected = [[index] * 3 for index in range(3)]
    for frame in range(2):
        for height, width in [(1, 1), (1, 3), (2, 4), (2, 4)]:
            expected += [
                [3 + frame, 3 + (i + 0.5) * 2 / height - 1, 3 + (j + 0.5) * 4 / width - 2]
                for i in range(height)
                for j in range(width)
            ]
    torch.testing.assert_close(batch.positions[0, : len(expected) + 1], torch.tensor([*expected, [5, 5, 5]]))


def test_a_token_that_is_read_holds_its_own_patches(random):
    clip = seen(random, frames=5, grid=(3, 4))
    patches = lay_out([[[clip]]], 8).media["seen/video"].values["patches"].numpy()
    for token, (group, row, column) in enumerate(np.ndindex(2, 2, 2)):
        for slot, (frame, down, right) in enumerate(np.ndindex(4, 2, 2)):
            source = min(4 * group + frame, 4), min(2 * row + down, 2), 2 * column + right
            assert np.array_equal(patches[token, slot], clip.features[source])


def test_small_scales_weigh_more_and_the_closing_block_nothing(random):
    weights = lay_out([[[drawn(random, closed=True)]]], 23).media["drawn/0"].values["weight"]
    assert weights.tolist() == [3] + [1.5] * 4 + [1] * 9 + [0] * 9


def test_no_text_target_is_in_a_prompt_or_crosses_into_media(random):
    prompt, caption = text(random, False, length=2), text(random, length=2)
    batch = lay_out([[[prompt, seen(random), caption, Spoken(codes(random, 1))]]], 12, mtp_depth=1)
    assert batch.weights[0].tolist() == [[0, 0]] * 7 + [[1, 1], [1, 1], [1, 0]] + [[0, 0]] * 2
    assert batch.targets[0, 7:10, 0].tolist() == caption.tokens[1:].tolist()


def test_each_row_that_speaks_reads_one_frame_and_predicts_the_next(random):
    sound, voice = codes(random, 3), codes(random, 70)
    media = lay_out([[], [[text(random, length=1), Spoken(sound, voice)]]], 10).media
    assert {kind: each.rows.tolist() for kind, each in media.items()} == {
        "voice": [12],
        "heard": [13, 14, 15],
        "spoken": [12, 13, 14, 15],
    }
    assert media["spoken"].values["codes"].tolist() == [*sound.tolist(), [-1, -1]]
    assert media["voice"].values["codes"][0].tolist() == voice[:64].tolist()


def test_media_stay_with_their_rows_however_a_batch_is_cut():
    batch = media_batch(media_config(), 0)
    batch = replace(batch, tokens=torch.arange(batch.tokens.numel()).view(batch.tokens.shape))

    def by_row(batches):
        return {
            (kind, name, int(each.tokens.flatten()[row])): value[number].tolist()
            for each in batches
            for kind, media in each.media.items()
            for name, value in media.values.items()
            for number, row in enumerate(media.rows)
        }

    joined = [each.join(multiple=7) for each in batch.split(4)]
    parts = [each.take(torch.arange(first, each.tokens.numel(), 3)) for each in joined for first in range(3)]
    assert by_row(Batch.from_tensors(part.tensors()) for part in parts) == by_row([batch])
