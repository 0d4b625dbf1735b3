"""The engine against one full pass of the training model."""

import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ernie.errors import UserError
from megatron_ernie.inference import engine
from megatron_ernie.inference.request import Request
from megatron_ernie.inference.runner import FEWEST_PAGES
from megatron_ernie.model.rows import Rows
from megatron_ernie.sequence.layout import batch_from_tokens
from tests.support.inference import assert_same, mixed_requests
from tests.support.training import record_routing


def read_ids(result):
    return [(result.prompt_ids + result.token_ids)[:-1]]


@pytest.mark.parametrize(
    "limits", [{}, {"max_batch": 3, "prefill_rows": 7}, {"cache_tokens": 80, "prefill_rows": 18}], ids=str
)
def test_each_step_has_the_logits_of_one_full_pass(load, limits, monkeypatch, nan_memory):
    model, seen, sample = load(**limits), {}, engine.sample

    def record(logits, draws, known_ids):
        seen.update({(draw.seed, draw.position): row for draw, row in zip(draws, logits.clone(), strict=True)})
        return sample(logits, draws, known_ids)

    monkeypatch.setattr(engine, "sample", record)
    requests = mixed_requests(10)
    for request, result in zip(requests, model.generate_all(requests), strict=True):
        start, expected = len(request.prompt), model.logits(read_ids(result))[0]
        actual = torch.stack([seen[request.seed, start + n] for n in range(len(result.token_ids))])
        torch.testing.assert_close(actual, expected[start - 1 :], rtol=0, atol=2e-5)
        log_probs = (actual / (request.temperature or 1)).log_softmax(1)[range(len(actual)), result.token_ids]
        torch.testing.assert_close(torch.tensor(result.log_probs), log_probs)
        if not request.temperature:
            assert result.token_ids == expected[start - 1 :].argmax(1).tolist()


def test_a_result_does_not_depend_on_the_rest_of_the_batch(model):
    requests = [replace(each, top_p=1 - n % 3 / 5) for n, each in enumerate(mixed_requests(8, experts=True))]
    assert_same(model.generate_all(requests), [model.generate_all([request])[0] for request in requests])


def test_requests_join_and_leave_between_steps(model):
    requests = mixed_requests(6, max_tokens=8)
    expected, ended, numbers = model.generate_all(requests), {}, []
    for request in requests:
        numbers.append(model.engine.add(request))
        ended |= model.engine.step()
    model.engine.cancel([numbers.pop(3)])
    while model.engine.unfinished:
        ended |= model.engine.step()
    assert sorted(ended) == numbers
    assert_same([ended[number] for number in numbers], expected[:3] + expected[4:])
    assert len(model.engine.cache.free) == model.engine.cache.capacity


def test_a_step_stays_within_its_limits(load):
    model, sizes = load(max_batch=4, prefill_rows=10), []
    model.backbone.register_forward_hook(lambda _, __, hidden: sizes.append(len(hidden)))
    assert len(model.generate_all(mixed_requests(20, max_tokens=3))) == 20
    assert 10 < max(sizes) <= 13


def test_an_abandoned_or_refused_call_leaves_nothing_behind(model):
    results = model.generate_each(mixed_requests(5))
    next(results)
    results.close()
    with pytest.raises(UserError, match="in request 2, the prompt has 65 tokens"):
        model.generate_all([Request([1]), Request([1] * 65)])
    assert not model.engine.unfinished and not model.engine.scheduler.waiting
    assert len(model.engine.cache.free) == model.engine.cache.capacity


@pytest.mark.parametrize("speculate", [False, True])
def test_the_reported_experts_are_those_of_a_full_pass(load, speculate):
    model = load(prefill_rows=9)
    for result in model.generate_all(mixed_requests(5, experts=True, speculate=speculate)):
        chosen = record_routing(SimpleNamespace(model=model.backbone))
        model.logits(read_ids(result))
        assert torch.equal(result.experts, torch.stack([ids for (ids,) in chosen.values()], dim=1))


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_speculation_changes_no_token_and_saves_steps(load, temperature):
    model, requests = load(prefill_rows=11), mixed_requests(12, temperature=temperature, top_p=0.9)
    requests.append(Request([5] * 55, temperature=temperature))
    plain = model.generate_all(requests)
    drafted = model.generate_all([replace(each, speculate=n != 4) for n, each in enumerate(requests)])
    assert_same(drafted, plain)
    assert 0 < sum(each.accepted for each in drafted) < sum(each.drafted for each in drafted)

    best, model, steps = max(range(12), key=lambda n: drafted[n].accepted), load(), []
    model.engine.add(replace(requests[best], speculate=True))
    while model.engine.unfinished:
        steps.append(model.engine.step())
    (alone,) = steps[-1].values()
    assert len(steps) == len(alone.token_ids) - alone.accepted < len(alone.token_ids)


def test_drafts_are_what_the_mtp_head_predicts_in_training(load, monkeypatch):
    model, drafts, sample = load(prefill_rows=5), {}, engine.sample

    def record(logits, draws, known_ids):
        samples = sample(logits, draws, known_ids)
        for draw, each in zip(draws, samples, strict=True):
            drafts.setdefault(draw.position, each)  # A draft comes before the draw that checks it.
        return samples

    monkeypatch.setattr(engine, "sample", record)
    result = model.generate("The class definition", max_tokens=30, temperature=0, speculate=True)
    ids = result.prompt_ids + result.token_ids
    compared = 0
    for position, (token, log_prob) in drafts.items():
        if position > len(result.prompt_ids) and log_prob != result.log_probs[position - len(result.prompt_ids)]:
            rows = Rows(batch_from_tokens(torch.tensor([[*ids[:position], token]]), 1), model.settings, model.mesh)
            assert -model.backbone.losses(model.backbone(rows), rows)[-2, 1] == pytest.approx(log_prob, abs=1e-4)
            compared += 1
    assert compared == result.drafted > 10


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_low_precision_samples_with_the_probabilities_that_it_scores(load, precision, request):
    if precision == "fp8":
        request.getfixturevalue("interpreter")
    model = load(precision=precision)
    result = model.generate("The class", max_tokens=2 if precision == "fp8" else 20, experts=True)
    batch = batch_from_tokens(torch.tensor([result.prompt_ids + result.token_ids]))
    scores = model.score(replace(batch, experts=result.experts[None])).log_probs[0, len(result.prompt_ids) - 1 :]
    torch.testing.assert_close(torch.tensor(result.log_probs), scores, rtol=0, atol=0.06)
    assert (model.backbone.layers["1"].mlp.experts.quantized is not None) == (precision == "fp8")


class NoHostValues(TorchDispatchMode):
    """Fails on what a CUDA graph cannot hold: reading a value on the host, or making a tensor of one."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.__name__.partition(".")[0] not in ("_local_scalar_dense", "nonzero", "lift_fresh"), op
        return op(*args, **kwargs or {})


def test_steps_padded_for_graphs_give_the_same_and_need_nothing_from_the_host(load):
    """As on a GPU, where steps of any size are replayed."""
    model, shapes, requests = load(), set(), mixed_requests(7, experts=True, speculate=True)
    runner = model.engine.runner

    def replay(function, *inputs):
        shapes.update(tuple(each.shape) for each in inputs if each.dtype == torch.int32)
        with NoHostValues():
            return function(*inputs)

    runner.most_replayed = math.inf
    for name in ("steps", "drafts", "heads"):
        setattr(runner, name, partial(replay, getattr(runner, name).function))
    assert_same(model.generate_all(requests), load(graphs=False).generate_all(requests))
    assert {(4, 2048), (8, 2048)} <= shapes <= {(rows, 2048) for rows in (1, 2, 4, 8, 16)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("speculate", [False, True])
def test_graphs_give_what_eager_steps_give(load, device, speculate):
    requests = mixed_requests(12, experts=True, speculate=speculate)
    eager, graphed = (load(device=device, precision="fp32", graphs=on, max_batch=5) for on in (False, True))
    assert_same(graphed.generate_all(requests), eager.generate_all(requests))
    assert len(graphed.engine.runner.steps.captured) > 1
    assert not eager.engine.runner.steps.captured


def test_graphs_follow_a_page_table_that_grows(load, monkeypatch):
    monkeypatch.setitem(FEWEST_PAGES, "cpu", 1)
    model, requests = load(max_batch=2), [Request([5] * n, max_tokens=50, seed=n, speculate=n > 1) for n in (1, 2, 3)]
    assert_same(model.generate_all(requests), load(graphs=False).generate_all(requests))
    assert {pages for _, (_, pages), _ in model.engine.runner.steps.captured} == {1, 2, 4}


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_graphs_follow_a_change_of_the_weights(load, precision):
    used, fresh = load(precision=precision), load(precision=precision)
    before = used.generate("The class", max_tokens=8)
    for model in (used, fresh):
        model.backbone.layers["1"].mlp.experts.down.mul_(-3)
        model.engine.weights_changed()
    after = used.generate("The class", max_tokens=8)
    assert after.log_probs == fresh.generate("The class", max_tokens=8).log_probs != before.log_probs
