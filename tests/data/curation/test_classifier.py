import json
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

from megatron_ernie.data.curation.classifier import Classifier
from megatron_ernie.data.curation.settings import ClassifierSettings
from megatron_ernie.errors import UserError
from tests.data.curation.support import OFF, prepare
from tests.data.support import write_jsonl

transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "plain"]


@pytest.fixture
def tiny():
    torch.manual_seed(0)
    sizes = {"dim": 8, "n_layers": 1, "n_heads": 1, "hidden_dim": 8, "max_position_embeddings": 20}
    config = transformers.DistilBertConfig(
        vocab_size=8, initializer_range=0.7, id2label={0: "safe", 1: "harm"}, **sizes
    )
    model = transformers.DistilBertForSequenceClassification(config).eval()
    model.save_pretrained("tiny")
    transformers.DistilBertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}).save_pretrained("tiny")
    return model


def classifier(**settings):
    return Classifier(
        ClassifierSettings(**{"model": "tiny", "label": "harm", "remove": "above"} | settings), torch.device("cpu")
    )


@torch.no_grad()
def test_long_texts_are_read_to_their_end_and_batches_change_nothing(tiny):
    ids = np.random.default_rng(0).integers(5, 8, 40).tolist()
    windows = [ids[:3], ids[:16], ids[14:30], ids[28:]]
    short, *long = (tiny(torch.tensor([[2, *window, 3]])).logits.softmax(1)[0, 1].item() for window in windows)
    texts = [" ".join(WORDS[token] for token in each) for each in (ids, ids[:3])]
    assert classifier(batch=3).scores(texts) == pytest.approx([max(long), short], abs=1e-5)
    mean = np.average(long, weights=[18, 18, 14])
    assert classifier(remove="below").scores(texts) == pytest.approx([mean, short], abs=1e-5)
    removed = prepare(
        write_jsonl(Path("a.jsonl"), texts),
        **OFF,
        classifier={"model": "tiny", "label": "harm", "remove": "below", "threshold": (mean + short) / 2},
    )
    assert list(removed) == [f"a.jsonl, line {1 if mean < short else 2}"]


def test_a_wrong_label_an_untrained_head_and_a_models_own_code_are_refused(tiny):
    with pytest.raises(UserError, match="one of the labels of tiny: safe, harm"):
        classifier(label="toxic")
    tiny.distilbert.save_pretrained("tiny")
    with pytest.raises(UserError, match="scores would be random"):
        classifier()
    Path("tiny/own.py").write_text("open('ran', 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    Path("tiny/config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    with pytest.raises(UserError, match="needs no code of its own"):
        classifier()
    assert not Path("ran").exists()


@pytest.mark.large
def test_a_classifier_from_the_hub_finds_a_passage_at_the_end_of_a_long_text():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    try:
        snapshot_download(name, allow_patterns=["config.json"])
    except OSError:
        pytest.skip(f"{name} cannot be had")
    praise, scorn = "A wonderful, moving film that I loved. ", "A dreadful, boring mess that I hated. "
    removed = prepare(
        write_jsonl(Path("a.jsonl"), [praise, scorn, praise * 70, praise * 70 + scorn * 20]),
        **OFF,
        classifier={"model": name, "label": "NEGATIVE", "remove": "above", "window": 128},
    )
    assert list(removed) == ["a.jsonl, line 2", "a.jsonl, line 4"]
