"""What `megatron_ernie.load` returns."""

import subprocess
import sys

import pytest
import torch

from benchmarks.peer_model import build_peer
from megatron_ernie.errors import UserError
from megatron_ernie.inference import memory
from megatron_ernie.inference import model as model_module
from megatron_ernie.sequence.layout import Piece, lay_out
from tests.support.training import read_checkpoint


def test_the_package_and_the_commands_import_no_torch():
    program = "import sys, megatron_ernie.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_logits_and_greedy_text_are_those_of_transformers_on_the_checkpoint(model, run_folder):
    pytest.importorskip("transformers")
    stored = read_checkpoint(run_folder).items()
    weights = {name[6:]: each for name, each in stored if name.startswith("model.") and ".mtp." not in name}
    peer = build_peer(model.settings, 301, weights, experts_implementation="eager").eval()
    ids = torch.tensor([[model.tokenizer.start_id, *model.tokenizer.encode(["The class"])[0]]])
    expected = peer.generate(ids, max_new_tokens=20, do_sample=False, eos_token_id=model.tokenizer.end_id)
    result = model.generate("The class", temperature=0, max_tokens=20)
    assert result.prompt_ids + result.token_ids == expected[0].tolist()
    assert "The class" + result.text == model.tokenizer.decode(expected[0])
    both = torch.cat([expected, expected.flip(1)])
    torch.testing.assert_close(model.logits(both), peer(both).logits, rtol=0, atol=1e-4)


def test_packed_documents_are_scored_as_their_logits_say(model, monkeypatch):
    monkeypatch.setitem(model_module.SCORED_LOGITS, "cpu", 7 * 301)
    results = [model.generate("The", max_tokens=9, temperature=temperature) for temperature in (0, 1)]
    documents = [torch.tensor(each.prompt_ids + each.token_ids) for each in results]
    batch = lay_out([[Piece(each.numpy(), len(each) - 1) for each in documents], []], 40)
    scores, targets = model.score(batch), torch.cat([each[1:] for each in documents])
    logits = torch.cat([model.logits(each[None, :-1])[0] for each in documents])
    torch.testing.assert_close(scores.log_probs[batch.real], logits.log_softmax(1)[range(len(targets)), targets])
    assert torch.equal(scores.is_greedy[batch.real], logits.argmax(1) == targets)
    assert 9 <= scores.is_greedy[batch.real].sum() < len(targets)


def test_a_callers_autocast_changes_nothing(load):
    def results(model):
        return model.generate("The", max_tokens=5).log_probs, model.logits([[1, 2, 3]]).tolist()

    expected = results(load())
    with torch.autocast("cpu", torch.bfloat16):
        assert results(load()) == expected


def test_the_seed_decides_the_text(model):
    first, again, other = (model.generate("", max_tokens=20, seed=seed).text for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("speculate", [False, True])
def test_generation_says_why_it_ended(model, load, speculate):
    def generate(model, prompt="The", **options):
        return model.generate(prompt, seed=3, speculate=speculate, **{"max_tokens": 20} | options)

    whole = generate(model)
    assert (whole.finish_reason, len(whole.token_ids)) == ("max_tokens", 20)

    stop = whole.text[6:10]
    stopped = generate(model, stop=["never said", stop])
    assert (stopped.finish_reason, stopped.text) == ("stop", whole.text[: whole.text.index(stop)])
    assert stop not in model.tokenizer.decode(stopped.token_ids[:-1])

    other = load()
    other.tokenizer.end_ids = (whole.token_ids[9],)
    ended, count = generate(other), whole.token_ids.index(whole.token_ids[9])
    assert (ended.finish_reason, ended.token_ids) == ("end", whole.token_ids[: count + 1])
    assert ended.text == model.tokenizer.decode(whole.token_ids[:count])

    for length in (59, 60, 64):
        full = generate(model, [7] * length, max_tokens=10**12)
        assert (full.finish_reason, len(full.token_ids)) == ("max_length", 65 - length)


def test_rows_of_the_head_past_the_tokenizer_are_never_sampled(model):
    model.tokenizer.vocab_size = 258
    assert max(model.generate([1, 2], max_tokens=40).token_ids) < 258


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ([1] * 65, {}, "65 tokens, and the model's max_length is 64"),
        ("x" * 10**6, {}, "1,000,000 characters"),
        ([], {}, "no token"),
        ([301], {}, "outside 0 to 300"),
        (["one", "two"], {}, "generate_all"),
        ("x", {"to": "image"}, "only text"),
        ("x", {"temperature": -1}, "temperature is -1"),
        ("x", {"temperature": float("nan")}, "temperature is nan"),
        ("x", {"top_p": 0}, "top_p is 0"),
        ("x", {"max_tokens": 0}, "max_tokens is 0"),
        ("x", {"stop": ""}, "stop string is empty"),
        ([1] * 30, {"max_tokens": 4}, "33 positions, and the KV cache has room for 32"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_by_name(load, prompt, options, named):
    with pytest.raises(UserError, match=named):
        load(cache_tokens=32).generate(prompt, **options)


@pytest.mark.parametrize("ids", [[1, 2], [[]], [[0.5]], [[-1]], [[301]]], ids=str)
def test_bad_token_ids_are_refused(model, ids):
    with pytest.raises(UserError, match="token"):
        model.logits(ids)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tp": 3}, "tp=3 does not divide model.heads=4"),
        ({"ep": 2}, "torchrun --nproc-per-node 2"),
        ({"tp": 0}, "tp is 0"),
        ({"precision": "fp16"}, "precision fp16 is unknown"),
        ({"device": "tpu"}, "device tpu is unknown"),
        ({"max_batch": 0}, "max_batch is 0"),
    ],
)
def test_a_bad_option_is_refused_by_name(load, options, named):
    with pytest.raises(UserError, match=named):
        load(**options)


def test_a_model_is_refused_just_where_it_cannot_fit(model, load, monkeypatch):
    size = sum(weight.nbytes for weight in model.backbone.parameters())
    monkeypatch.setattr(memory, "_available", lambda _: size - 1)
    with pytest.raises(UserError, match=r"does not fit.*Use the precision bf16"):
        load()
    small = load(precision="bf16")
    cache = sum(pages.nbytes for pair in small.engine.cache.layers.values() for pages in pair)
    assert size / 8 < cache < size / 2
