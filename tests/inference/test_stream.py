"""From tokens to text."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megatron_ernie.inference.stream import Continuation
from megatron_ernie.tokenizers.bpe import BpeTokenizer
from megatron_ernie.tokenizers.huggingface import HuggingFaceTokenizer

TEXT = "a cat 猫咪 😀 is a cat"


def like_llama():
    """It marks a word's start, drops the text's first space, and spells other characters in bytes."""
    pieces = ["<s>", "</s>", "▁", "a", "▁a", *"ctis", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return HuggingFaceTokenizer(tokenizer.to_str(), 0, 1)


@pytest.mark.parametrize("tokenizer", [BpeTokenizer([(0, 32), (0, 97)]), like_llama()], ids=["utf-16", "llama"])
def test_prompt_and_continuation_make_up_the_text_wherever_it_is_cut(tokenizer):
    ids = tokenizer.encode_prompt(TEXT)
    for cut in range(1, len(ids)):
        prompt = tokenizer.decode(ids[:cut]).rstrip("\N{REPLACEMENT CHARACTER}")
        assert prompt + Continuation(tokenizer, ids[:cut]).text(ids[cut:]) == TEXT
