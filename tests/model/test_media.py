"""Images, video and sound in the backbone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_ernie.model.rows import Rows
from megatron_ernie.sequence.document import Drawn, Spoken
from megatron_ernie.sequence.layout import lay_out
from megatron_ernie.sequence.shapes import AudioShape
from megatron_ernie.tokenizers.scales import add_scale, resize
from tests.support.documents import VISION, codes, documents, media_batch, media_config, text
from tests.support.training import make_trainer

THREE_LEVELS = AudioShape(levels=3, codebook_size=7)


class Listening(Rows):
    """Keeps the audio heads' logits."""

    def choose_codes(self, level, logits):
        self.logits = {**getattr(self, "logits", {}), level: logits}
        return super().choose_codes(level, logits)


@torch.no_grad()
def run(trainer, batch):
    rows = Listening(batch, trainer.config.model, trainer.mesh)
    return trainer.model(rows), rows


def clip_of(bits, grids):
    """The part for bits [frame][scale], as generation would build it."""
    inputs = []
    for frame in bits:
        total = torch.zeros(*grids[-1], 4)
        for scale, grid in zip(frame, grids, strict=True):
            inputs.append(resize(total, grid))
            total = add_scale(total, scale)
        inputs.append(total)
    targets = [scale for frame in bits for scale in (*frame, frame[-1])]
    inputs, targets = (torch.cat([each.flatten(0, 1) for each in part]).numpy() for part in (inputs, targets))
    return Drawn(inputs, targets, grids, len(bits), True, 0, True, 1)


@pytest.mark.parametrize(("frame", "scale"), list(np.ndindex(2, 3)))
def test_a_scales_bits_change_no_logit_of_that_scale_or_an_earlier_one(frame, scale):
    trainer, grids = make_trainer(media_config()), VISION.grids((3, 3))
    generator, prompt = torch.Generator().manual_seed(0), text(np.random.default_rng(0), False, length=2)
    bits = [[torch.rand(*grid, 4, generator=generator) < 0.5 for grid in grids] for _ in range(3)]

    def logits():
        hidden, _ = run(trainer, lay_out([[[prompt, clip_of(bits, grids)]]], 72))
        return trainer.model.bit_heads.logits(hidden[3:], 0)

    before = logits()
    bits[frame][scale] = ~bits[frame][scale]
    changed = (logits() != before).any(1)
    end = 23 * frame + (1, 5, 14)[scale]
    assert not changed[:end].any()
    assert changed[end : 23 * frame + 46].all()


@pytest.mark.parametrize("level", range(3))
def test_no_audio_head_sees_its_own_or_a_later_code(level):
    trainer, random = make_trainer(media_config({"audio": THREE_LEVELS})), np.random.default_rng(0)
    prompt, sound = text(random, False), codes(random, 4, THREE_LEVELS)

    def logits():
        _, rows = run(trainer, lay_out([[[prompt, Spoken(sound)]]], 16))
        return torch.stack([rows.logits[each][:, :7] for each in range(3)], dim=1)

    before = logits()
    sound[2, level] = (sound[2, level] + 1) % 7
    changed = (logits() != before).any(2).flatten()
    assert changed.tolist() == [place > 2 * 3 + level for place in range(15)]


def test_the_voice_reaches_every_frame():
    trainer, random = make_trainer(media_config()), np.random.default_rng(0)
    prompt, sound = text(random, False), codes(random)
    voices = None, codes(random, 3), codes(random, 9)
    logits = [run(trainer, lay_out([[[prompt, Spoken(sound, voice)]]], 16))[1].logits[0] for voice in voices]
    assert all((logits[one] != logits[one - 1]).any(1).all() for one in range(3))


def test_a_document_is_the_same_alone_and_in_a_pack():
    trainer, each = make_trainer(media_config()), list(documents(np.random.default_rng(0)).values())
    packed, _ = run(trainer, lay_out([each], 256))
    alone = [run(trainer, lay_out([[document]], sum(part.length for part in document)))[0] for document in each]
    torch.testing.assert_close(packed[: sum(map(len, alone))], torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_the_merger_is_attention_and_a_mean_over_both_paths():
    merger = make_trainer(
        media_config({"vision": VISION.model_copy(update={"vit_width": 64})})
    ).model.inputs.vision.merger
    patches = torch.randn(3, 16, 5 + 64, generator=torch.Generator().manual_seed(0))
    x = torch.cat(
        [patches[..., :5] @ merger.cnn_projection.T + merger.slots[::2], patches[..., 5:] + merger.slots[1::2]], 1
    )
    attention = torch.nn.MultiheadAttention(64, 2, bias=False, batch_first=True)
    attention.load_state_dict({"in_proj_weight": merger.query_key_value, "out_proj.weight": merger.output})
    normed = F.rms_norm(x, [64], eps=1e-5)
    expected = (x + attention(normed, normed, normed)[0]).mean(1) @ merger.projection.T
    torch.testing.assert_close(merger(patches), expected)


def test_the_losses_are_those_of_their_formulas():
    config = media_config({"mtp_depth": 0})
    trainer, batch = make_trainer(config), media_batch(config, 0)
    (hidden, rows), model, expected = run(trainer, batch), trainer.model, {}
    errors = F.cross_entropy(model.norm(hidden) @ model.embedding.T, batch.targets.flatten(), reduction="none")
    expected["loss/text"] = total = errors[batch.weights.flatten() > 0].mean()
    for name, level in (("image", 1), ("video", 0)):
        drawn = batch.media[f"drawn/{level}"]
        chances = model.bit_heads.logits(hidden[drawn.rows], level).sigmoid()
        errors = -torch.where(drawn.values["bits"], chances, 1 - chances).log().mean(1)
        weights = drawn.values["weight"]
        expected[f"loss/{name}"] = errors[weights > 0].mean()
        total = total + errors @ weights / weights.sum()
    first, second = batch.media["spoken"].values["codes"].T
    errors = [
        F.cross_entropy(rows.logits[0], torch.where(first < 0, 7, first), reduction="none"),
        F.cross_entropy(rows.logits[1][second >= 0], second[second >= 0], reduction="none"),
    ]
    expected["loss/audio"] = torch.cat(errors).mean()
    expected["loss"] = total + expected["loss/audio"]
    assert trainer.evaluate([batch]) == pytest.approx({name: value.item() for name, value in expected.items()}, 1e-5)


def test_every_weight_gets_a_gradient():
    config = media_config()
    trainer = make_trainer(config)
    trainer.step(media_batch(config, 0), 1)
    assert [name for name, weight in trainer.model.named_parameters() if not weight.grad.any()] == []


def test_a_step_reports_only_the_modalities_that_it_had():
    config = media_config()
    batch = media_batch(config, 0)
    metrics = make_trainer(config).step(replace(batch.split(1)[3], weights=batch.weights[3:4] * 0), 1)
    assert {name for name in metrics if name.startswith("loss/")} == {"loss/image"}
