import copy
import json
import shutil

import huggingface_hub.constants
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.settings import TextTokenizerSettings
from megatron_ernie.tokenizers.text import load_text_tokenizer
from tests.tokenizers.texts import AWKWARD, corpus, encode_each

CONFIG = {"bos_token": "<s>", "eos_token": "</s>"}
PLAIN = [text for text in AWKWARD if "<s>" not in text] + corpus()[:3]


@pytest.fixture(scope="module")
def trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<pad>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=500, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    return tokenizer


@pytest.fixture
def peer(trained):
    return copy.deepcopy(trained)


def write(folder, tokenizer, /, **configs):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return folder


def load(path, **settings):
    return load_text_tokenizer(path, TextTokenizerSettings(path=str(path), **settings))


def test_ids_are_the_librarys_without_padding_truncation_template_or_dropout(peer, tmp_path):
    expected = [peer.encode(text).ids for text in PLAIN]
    peer.enable_padding(length=64)
    peer.enable_truncation(8)
    peer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    peer.model.dropout = 0.5
    tokenizer = load(write(tmp_path, peer, tokenizer_config=CONFIG))
    assert (tokenizer.vocab_size, tokenizer.dropout) == (500, 0)
    assert encode_each(tokenizer, PLAIN) == encode_each(tokenizer, PLAIN, range(len(PLAIN))) == expected
    for texts in ([], [""], PLAIN):
        assert [array.dtype for array in tokenizer.encode(texts)] == [np.int32, np.int64]


def test_every_string_round_trips_without_special_tokens(peer, tmp_path):
    tokenizer = load(write(tmp_path, peer, tokenizer_config=CONFIG))
    for text, ids in zip(AWKWARD, encode_each(tokenizer, AWKWARD), strict=True):
        assert tokenizer.decode([1, *ids, 2]) == text
        assert not {0, 1, 2} & set(ids)
    assert tokenizer.decode(tokenizer.encode(["a\ud83db"])[0]) == "a\ufffdb"
    with pytest.raises(UserError, match="Token id 500 "):
        tokenizer.decode([500])


def test_an_end_token_that_is_not_marked_special_cannot_be_spelled_either(peer, tmp_path):
    peer.add_tokens(["<stop>", "<think>"])
    tokenizer = load(write(tmp_path, peer, tokenizer_config=CONFIG), end_token="<stop>")
    (ids,) = encode_each(tokenizer, ["<think><stop>"])
    assert ids[0] == peer.token_to_id("<think>")
    assert tokenizer.end_id not in ids
    assert tokenizer.decode(ids) == "<think><stop>"


def test_a_unigram_model_keeps_special_spellings_as_text(tmp_path):
    pieces = [("<unk>", 0.0), ("<s>", 0.0), ("</s>", 0.0)] + [(letter, -5.0) for letter in "▁</s>a"]
    peer = Tokenizer(models.Unigram(pieces, unk_id=0))
    peer.pre_tokenizer, peer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    peer.add_special_tokens(["<s>", "</s>"])
    tokenizer = load(write(tmp_path, peer, tokenizer_config=CONFIG))
    (ids,) = encode_each(tokenizer, ["a</s> <s>a"])
    assert not {1, 2} & set(ids)
    assert tokenizer.decode(ids) == "a</s> <s>a"


@pytest.mark.parametrize(
    "configs",
    [
        {"tokenizer_config": CONFIG, "config": {"bos_token_id": 0, "eos_token_id": 0}},
        {"special_tokens_map": {"bos_token": {"content": "<s>"}, "eos_token": {"content": "</s>"}}},
        {"tokenizer_config": {"bos_token": None, "eos_token": "</s>"}, "config": {"bos_token_id": 1}},
        {"config": {"bos_token_id": 1, "eos_token_id": [2, 0]}},
    ],
)
def test_start_and_end_come_from_the_configs_beside_the_file(peer, tmp_path, configs):
    tokenizer = load(write(tmp_path, peer, **configs) / "tokenizer.json")
    assert (tokenizer.start_id, tokenizer.end_id) == (1, 2)


def test_a_saved_copy_stands_alone_and_keeps_the_chosen_tokens(peer, tmp_path):
    source = write(tmp_path / "source", peer, tokenizer_config=CONFIG)
    tokenizer = load(source, start_token="<pad>")
    assert tokenizer.fingerprint != load(source).fingerprint
    tokenizer.save(tmp_path / "copy")
    shutil.rmtree(source)
    for other in (load(tmp_path / "copy"), copy.deepcopy(tokenizer)):
        assert (other.start_id, other.end_id, other.fingerprint) == (0, 2, tokenizer.fingerprint)
        assert encode_each(other, AWKWARD) == encode_each(tokenizer, AWKWARD)


@pytest.mark.parametrize(
    ("configs", "settings", "message"),
    [
        ({}, {}, "names no start token. Set tokenizers.text.start_token .* such as <pad>, <s>, </s>"),
        ({"config": {"bos_token_id": 1, "eos_token_id": 500}}, {}, "does not have the end token 500"),
        ({"tokenizer_config": CONFIG}, {"end_token": "<eos>"}, "does not have the end token '<eos>'"),
        ({"tokenizer_config": CONFIG}, {"dropout": 0.1}, "tokenizers.text.dropout cannot apply"),
        ({"config": 3}, {}, "config.json as a JSON object"),
        ({"tokenizer": CONFIG}, {}, "tokenizer.json as a tokenizer"),
    ],
)
def test_a_mistake_is_named(peer, tmp_path, configs, settings, message):
    with pytest.raises(UserError, match=message):
        load(write(tmp_path, peer, **configs), **settings)


def test_a_tokenizer_that_is_not_there_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for name, message in [
        (tmp_path, "holds neither"),
        (tmp_path / "x", "does not exist"),
        ("a/b", "could not be fetched"),
    ]:
        with pytest.raises(UserError, match=message):
            load(name)


@pytest.mark.parametrize(
    ("name", "start_id", "end_id", "vocab_size"),
    [("openai-community/gpt2", 50256, 50256, 50257), ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 2, 49152)],
)
def test_a_hub_name_gives_the_published_tokenizer(name, start_id, end_id, vocab_size):
    try:
        peer = Tokenizer.from_file(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
    except OSError:
        pytest.skip("the Hugging Face hub is out of reach")
    tokenizer = load(name)
    assert (tokenizer.start_id, tokenizer.end_id, tokenizer.vocab_size) == (start_id, end_id, vocab_size)
    assert encode_each(tokenizer, PLAIN) == [peer.encode(text, add_special_tokens=False).ids for text in PLAIN]
    assert tokenizer.decode(tokenizer.encode(["<|endoftext|><|im_end|>"])[0]) == "<|endoftext|><|im_end|>"
