"""From text to tokens and back."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import megatron_ernie
from megatron_ernie.checkpoint.export import export_ernie
from megatron_ernie.checkpoint.huggingface import fetch_model
from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.errors import UserError
from megatron_ernie.inference.text import Continuation, StopSearch
from megatron_ernie.tokenizers.bpe import BpeTokenizer
from megatron_ernie.tokenizers.huggingface import HuggingFaceTokenizer

TEXT = "a cat 猫咪 😀 is a cat"


def like_llama(adds_start=True):
    """It marks a word's start, drops the text's first space, and spells other characters in bytes."""
    pieces = ["<s>", "</s>", "▁", "a", "▁a", *"ctis", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    if adds_start:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return HuggingFaceTokenizer(tokenizer.to_str(), 0, 1)


TOKENIZERS = {"utf-16": BpeTokenizer([(0, 32), (0, 97)]), "llama": like_llama()}
each_tokenizer = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)


@each_tokenizer
def test_a_stop_string_is_found_with_the_token_that_completes_it(tokenizer):
    text = f"{TEXT}, 猫不是狗也不是鱼 😀😁😂, and it sits   still"
    ids = tokenizer.encode_prompt(text)
    for stop in (text[start : start + length] for start in range(len(text)) for length in (1, 3, 20)):
        search = StopSearch(Continuation(tokenizer, ids[:1]), [stop])
        found = next(end for end in range(2, len(ids) + 1) if search.finds(ids[end - 1]))
        assert found == next(end for end in range(2, len(ids) + 1) if stop in tokenizer.decode(ids[:end])), stop


@each_tokenizer
def test_prompt_and_continuation_make_up_the_text_wherever_it_is_cut(tokenizer):
    ids = tokenizer.encode_prompt(TEXT)
    for cut in range(1, len(ids)):
        prompt = tokenizer.decode(ids[:cut]).rstrip("\N{REPLACEMENT CHARACTER}")
        assert prompt + Continuation(tokenizer, ids[:cut]).text(ids[cut:]) == TEXT


@pytest.mark.parametrize("adds_start", [False, True])
def test_a_foreign_tokenizer_gives_a_prompt_the_ids_that_transformers_gives(tmp_path, adds_start):
    transformers, tokenizer = pytest.importorskip("transformers"), like_llama(adds_start)
    tokenizer.save(tmp_path)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)("a cat</s>a").input_ids
    assert tokenizer.encode_prompt("a cat</s>a") == expected
    assert (expected[0] == 0, expected.count(1)) == (adds_start, 1)
    assert tokenizer.encode_prompt("") == [0]


def test_a_model_trained_here_gets_the_start_token_whatever_its_tokenizer_adds(job, tmp_path):
    like_llama(adds_start=False).save("foreign")
    run = job.train("tokenizers.text={path: foreign, dropout: 0}", "train.steps=1")
    export_ernie(open_model(run), tmp_path / "export")
    for folder in (run, "export"):
        assert megatron_ernie.load(folder, device="cpu").generate("a", max_tokens=1).prompt_ids == [0, 4]


@pytest.mark.large
def test_smollm2_writes_the_greedy_text_of_transformers():
    transformers = pytest.importorskip("transformers")
    try:
        folder = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    except UserError as error:
        pytest.skip(str(error))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompts = ["Gravity is", tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)]
    model = megatron_ernie.load(folder, device="cpu")
    results = model.generate_all(megatron_ernie.Request(prompt, max_tokens=24, temperature=0) for prompt in prompts)
    for prompt, result in zip(prompts, results, strict=True):
        (ids,) = peer.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=24, do_sample=False).tolist()
        assert result.prompt_ids + result.token_ids == ids
        assert result.text == tokenizer.decode(ids[len(result.prompt_ids) :], skip_special_tokens=True)
    assert [result.finish_reason for result in results] == ["max_tokens", "end"]
