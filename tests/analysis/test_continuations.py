import pytest
import torch

import megatron_ernie
from megatron_ernie.analysis.continuations import score_continuations

LONG = list(range(260, 275))
PAIRS = [
    *((LONG, rest) for rest in ([5], [6, 7, 8], [6, 7, 9], [5])),
    *(([3], rest) for rest in ([4, 4], [9])),
    (LONG[:-1], [1, 2]),
    (LONG, [7]),
]


@pytest.fixture(scope="module")
def model(trained):
    return megatron_ernie.load(trained / "run", device="cpu")


@pytest.mark.parametrize("positions", [1, 17, 8192])
def test_each_continuation_scores_as_it_does_alone(model, monkeypatch, positions):
    monkeypatch.setattr("megatron_ernie.analysis.continuations.BATCH_POSITIONS", positions)
    pairs = [*PAIRS, (LONG, model.generate(LONG, temperature=0, max_tokens=2).token_ids)]
    scores = list(score_continuations(model, pairs))
    for (context, rest), (log_prob, is_greedy) in zip(pairs, scores, strict=True):
        logits = model.logits([context + rest[:-1]])[0, -len(rest) :]
        assert log_prob == pytest.approx(logits.log_softmax(1)[torch.arange(len(rest)), rest].sum().item(), abs=1e-4)
        assert is_greedy == (logits.argmax(1).tolist() == rest)
    assert scores[-1][1]


def test_the_choices_of_a_question_read_its_context_once(model, monkeypatch):
    score, sizes = model.score, []
    monkeypatch.setattr(model, "score", lambda batch: sizes.append(batch.tokens.numel()) or score(batch))
    list(score_continuations(model, PAIRS[:4]))
    assert sizes == [14 + 1 + 3 + 3 + 1]
