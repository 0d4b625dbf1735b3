"""A tiny model on disk to generate from."""

import numpy as np
import torch

import megatron_ernie
from benchmarks.ranks import PRELOAD
from megatron_ernie.inference.request import Request
from megatron_ernie.sequence.layout import batch_from_tokens

PRELOAD.extend(["megatron_ernie.inference.model", __name__])


def mixed_requests(count, longest=40, **options):
    """Prompts of ids, from one token up, with limits and seeds that differ."""
    generator = torch.Generator().manual_seed(0)
    lengths = [1, 2, 3, *torch.randint(4, longest, (count,), generator=generator).tolist()][:count]
    return [
        Request(
            torch.randint(256, (length,), generator=generator).tolist(),
            **{"max_tokens": 1 + 7 * number % 19, "seed": number, "temperature": number % 2 * 0.8} | options,
        )
        for number, length in enumerate(lengths)
    ]


def assert_same(actual, expected):
    assert [each.token_ids for each in actual] == [each.token_ids for each in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.text, ours.finish_reason) == (theirs.text, theirs.finish_reason)
        torch.testing.assert_close(ours.log_probs, theirs.log_probs, rtol=0, atol=1e-4)
        torch.testing.assert_close(ours.experts, theirs.experts)
        for name in ("bits", "pixels", "codes", "sound"):
            assert np.array_equal(getattr(ours, name), getattr(theirs, name)), name


def use_model(_, folder, layout):
    """Logits, scores and generations. With two replicas, one idles at the end, and all through the last request."""
    model = megatron_ernie.load(folder, device="cpu", prefill_rows=13, **layout)
    ids = torch.randint(301, (3, 8), generator=torch.Generator().manual_seed(0))
    requests = mixed_requests(5, longest=20, experts=True, speculate=True, top_p=0.9)
    generations = [*model.generate_all(requests), model.generate("The", max_tokens=3)]
    return model.logits(ids[:, :-1]), model.score(batch_from_tokens(ids)), generations
