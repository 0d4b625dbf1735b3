"""On text, the backbone and the trainer compute what transformers' ERNIE 4.5 MoE does under torch's AdamW."""

import pydoc_data.topics

import pytest
import torch
import torch.nn.functional as F

from benchmarks.peer_model import build_peer, rename
from megatron_ernie.model.rows import Rows
from megatron_ernie.sequence.layout import Piece, batch_from_tokens, lay_out
from tests.support.training import assemble, make_trainer, relative_error, tiny_config

pytest.importorskip("transformers")

TEXT = torch.tensor(list(pydoc_data.topics.topics["types"].encode()))
SHAPES = {
    "tied-shared-dense-first": {},
    "untied-no-shared-no-gqa": {"tie_embeddings": False, "shared_experts": 0, "dense_layers": 0, "kv_heads": 4},
}


def text_rows(step, sequences=3, length=70):
    return TEXT[step * sequences * length :][: sequences * (length + 1)].view(sequences, length + 1)


def both_models(shape, **sections):
    config = tiny_config(model=shape | {"mtp_depth": 0}, train={"bias_speed": 0, "steps": 20}, **sections)
    trainer = make_trainer(config, vocabulary=256)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in trainer.model.state_dict().items():
        if tensor.dim() == 1:  # Gains of 1 and biases of 0 would hide a mix-up.
            tensor += torch.randn(tensor.shape, generator=generator) * (0.02 if name.endswith("bias") else 0.2)
    return trainer, build_peer(config.model, 256, trainer.model.state_dict(), experts_implementation="eager")


def our_logits(trainer, batch):
    model = trainer.model
    hidden = model.norm(model(Rows(batch, model.settings, trainer.mesh)))
    return F.linear(hidden, model.embedding if model.head is None else model.head).unflatten(0, batch.tokens.shape)


def peer_loss(peer, rows):
    return F.cross_entropy(peer(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_logits_and_every_gradient_match(shape):
    trainer, peer = both_models(shape, optimizer={"clip": None})
    rows = text_rows(0)
    torch.testing.assert_close(
        our_logits(trainer, batch_from_tokens(rows)), peer(rows[:, :-1]).logits, rtol=0, atol=1e-4
    )

    trainer.step(batch_from_tokens(rows), 1)
    peer_loss(peer, rows).backward()
    ours = rename(assemble(trainer.optimizer.boxes("grad")))
    theirs = {name: weight.grad for name, weight in peer.named_parameters() if weight.requires_grad}
    assert ours.keys() == theirs.keys()
    assert max(relative_error(ours[name], theirs[name]) for name in ours) < 1e-4
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_twenty_optimizer_steps_match(shape):
    trainer, peer = both_models(shape, optimizer={"lr": 3e-3}, schedule={"warmup_steps": 0, "decay_fraction": 0})
    trained = [weight for weight in peer.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.dim() > 1], "weight_decay": 0.1},
        {"params": [weight for weight in trained if weight.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95))
    for step in range(1, 21):
        metrics = trainer.step(batch_from_tokens(text_rows(step)), step)
        loss = peer_loss(peer, text_rows(step))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-3)
        assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    assert metrics["loss"] < 4


def test_packed_documents_get_the_logits_that_each_gets_alone():
    trainer, peer = both_models({})
    documents = [TEXT[:31], TEXT[100:102], TEXT[200:341]]
    batch = lay_out([[Piece(document.numpy(), len(document) - 1) for document in documents]], 180)
    alone = torch.cat([peer(document[None, :-1]).logits[0] for document in documents])
    torch.testing.assert_close(our_logits(trainer, batch)[batch.real], alone, rtol=0, atol=1e-4)
