"""The model learns real text."""

import numpy as np
import pytest
import torch

import megatron_ernie
from megatron_ernie.data.corpus import Corpus
from megatron_ernie.tokenizers.bundle import Tokenizers
from megatron_ernie.tokenizers.text import load_text_tokenizer
from tests.support.training import read_metrics

RECIPE = [
    "tokenizers.text={vocab_size: 4096, dropout: 0}",
    "model={layers: 3, hidden: 128, heads: 2, experts: 16, experts_per_token: 2, expert_width: 64, shared_experts: 1}",
    "train={steps: 700, seq_len: 128, global_batch: 16, micro_batch: 16, bias_speed: 3e-3, valid_sequences: null}",
    "optimizer.lr=3e-3",
    "schedule={warmup_steps: 50, decay_fraction: 0.4}",
]


def pairs(stream, sequences):
    batch = stream.batch(range(sequences))
    return batch.tokens[batch.real].numpy(), batch.targets[..., 0][batch.real].numpy()


def kneser_ney_loss(train, valid, vocabulary):
    """Of an interpolated Kneser-Ney bigram model, at the discount that is best for `valid`."""
    counts = np.zeros((vocabulary, vocabulary), np.float32)
    np.add.at(counts, train, 1)
    totals, followers, contexts = counts.sum(1), (counts > 0).sum(1), (counts > 0).sum(0) + 0.5
    first, second = valid

    def loss(discount):
        spare = np.where(totals > 0, discount * followers / np.maximum(totals, 1), 1)
        seen = np.maximum(counts[first, second] - discount, 0) / np.maximum(totals[first], 1)
        return -np.log(seen + spare[first] * contexts[second] / contexts.sum()).mean()

    return min(loss(discount) for discount in (0.5, 0.6, 0.7, 0.8, 0.9))


def expert_shares(folder, batch):
    """Each expert's tokens over its layer's mean. A single step says little: it may hold only one language."""
    model = megatron_ernie.load(folder)
    routers = model.backbone.train().routers().values()
    model.score(batch)
    counts = torch.stack([router.counts for router in routers]).float()
    return counts / counts.mean(1, keepdim=True)


@pytest.mark.parametrize("precision", ["auto", pytest.param("fp8", marks=pytest.mark.large)])
def test_english_and_chinese_are_learnt_better_than_by_bigrams_with_all_experts(job, sample_data, precision):
    data = f"data={{train: '{sample_data}/train/*.jsonl', valid: '{sample_data}/valid/*.jsonl'}}"
    overrides = [
        *RECIPE,
        data,
        f"train.precision={precision}",
        f"run.device={'cuda' if torch.cuda.is_available() else 'cpu'}",
    ]
    folder = job.train(*overrides)
    tokenizer = load_text_tokenizer(folder / "tokenizers" / "text")
    corpus = Corpus(job.config(*overrides).data).index(Tokenizers(tokenizer))
    valid = corpus.valid_stream(128, 0)
    train = pairs(corpus.train_stream(128, 0, seed=0), corpus.train_tokens // 128)
    bigrams = kneser_ney_loss(train, pairs(valid, valid.sequences), tokenizer.vocab_size)

    lines = read_metrics(folder)
    print(f"validation loss {lines[-1]['valid/loss/text']:.3f}, bigrams {bigrams:.3f}, {lines[-1]}")
    assert lines[-1]["valid/loss/text"] < bigrams
    shares = expert_shares(folder, valid.batch(range(valid.sequences)))
    print(f"the least used expert has {shares.min():.2f} of an even share")
    assert shares.min() > 0.25
