import re
import runpy
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from megatron_ernie import config as config_module
from megatron_ernie.config import config_text, read_config
from megatron_ernie.data.curation.settings import PrepareConfig
from megatron_ernie.errors import UserError
from megatron_ernie.model.layout import check_layout
from megatron_ernie.rl.settings import RLConfig
from megatron_ernie.training.settings import Config

EXAMPLES = Path(__file__).parents[1] / "examples"
CLEAN = "run:\n  dir: 运行 1\ndata:\n  train: a.jsonl\ntrain:\n  steps: 10\noptimizer:\n  lr: 0.0001\n"
ENTRY = {"weight": None, "name": None, "direction": "both"}


@pytest.fixture
def read(tmp_path):
    def read(*overrides, content=CLEAN):
        (tmp_path / "job.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_config(Config, tmp_path / "job.yaml", overrides)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("0.0001", "1e-4").replace("10\n", "1e1\n"),
        CLEAN.replace("10\n", "010\n") + "model:\n",
    ],
)
def test_a_config_as_people_save_it_reads_like_the_clean_one(read, content):
    assert read(content=content) == read()


@pytest.mark.parametrize(
    ("override", "key", "value"),
    [
        ("optimizer.lr=3e-4", "optimizer.lr", 3e-4),
        ("train.seq_len=8_192", "train.seq_len", 8192),
        ("optimizer.betas=[0.8, 0.9]", "optimizer.betas", [0.8, 0.9]),
        ("optimizer.clip=null", "optimizer.clip", None),
        ("model.tie_embeddings=false", "model.tie_embeddings", False),
        ("run.dir=2027-01-02", "run.dir", "2027-01-02"),
        ("run.dir=123", "run.dir", "123"),
        ("run.dir=1.10", "run.dir", "1.10"),
        ("run.dir=no", "run.dir", "no"),
        ("run.dir=a=b #1: c", "run.dir", "a=b #1: c"),
        ("data.train=*.jsonl", "data.train", [ENTRY | {"path": "*.jsonl"}]),
        ("data.train=[{path: a, weight: 2}]", "data.train", [ENTRY | {"path": "a", "weight": 2}]),
    ],
)
def test_an_override_means_what_was_typed(read, override, key, value):
    assert read(override).flat()[key] == value


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hiden=3", "model.hiden is not a setting. Did you mean model.hidden?"),
        ("modle.hidden=3", "modle is not a setting. Did you mean model?"),
        ("steps=3", "steps is not a setting. Did you mean train.steps?"),
        ("train.lr=3", "train.lr is not a setting. Did you mean optimizer.lr?"),
        ("data.train=[{path: a, wieght: 2}]", "Did you mean data.train.0.weight?"),
        ("schedule.zzz=1", "The choices are schedule.kind, schedule.warmup_steps"),
        ("model.layers=0", "model.layers=0 is not valid: it should be greater than 0"),
        ("model.layers=true", "model.layers=true is not valid"),
        ("model.hidden=250", "model.heads=4 does not divide model.hidden=250"),
        ("model.hidden=32", "model.head_dim=8 (model.hidden / model.heads) must be an even number from 16 to 256"),
        ("model.kv_heads=3", "model.kv_heads=3 does not divide model.heads=4. Use 1, 2, 4."),
        ("model.experts_per_token=17", "model.experts_per_token=17 is more than model.experts=16"),
        ("model.heads=x", "model.heads=x is not valid"),
        ("optimizer.lr=nan", "optimizer.lr=nan is not valid"),
        ("train.precision=fp16", "'auto', 'fp32', 'bf16' or 'fp8'"),
        ("train.tokens=5", "train.steps and train.tokens are both set"),
        ("train.steps=null", "Set train.steps or train.tokens"),
        ("train.seq_len=1e9", "more than the limit of 1,048,576 tokens"),
        ("run.dir=\udcff", "is not UTF-8 text"),
        ("run=null", "run.dir is not set"),
        ("run.dir=", "run.dir is not set"),
        ("model=big", "model is a section"),
        ("train.steps", "train.steps is not of the form key=value"),
        ("train.steps.x=1", "train.steps is 10 and has no keys"),
        ("optimizer.betas=[1,", "the override optimizer.betas=[1, is not valid YAML"),
    ],
)
def test_a_mistake_is_named(read, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(override)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "job.yaml is empty"),
        ("just words", "job.yaml is not a config"),
        (b"\x89PNG\r\n\x1a\n\x00", "job.yaml is not YAML text"),
        (CLEAN + "train:\n  seq_len: 8\n", "job.yaml, line 9 is not valid YAML: the key train is given twice"),
        (CLEAN.replace("  steps", "\tsteps"), "job.yaml, line 6 is not valid YAML"),
        (CLEAN + "model.layers: 2\n", "write each section as its own indented block"),
        (CLEAN + "model: !!python/object/apply:os.getcwd []\n", "job.yaml, line 9 is not valid YAML"),
        ("[" * 5000, "nested too deeply"),
        ("[" * 2**23, "nested too deeply"),
        ("data: &a {train: *a}", "nested too deeply"),
        ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)), "the limit is 32 levels"),
        ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)), "over 16 MiB"),
        ("a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(12)), "16 MiB"),
        (CLEAN.replace("steps: ", "steps:\xa0"), "steps:<no-break space>10"),
        (CLEAN.replace("a.jsonl", r'"a\0"'), "job.yaml, line 4 is not valid YAML"),
    ],
    ids=range(15),
)
def test_a_bad_file_is_named(read, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(content=content)


@pytest.mark.parametrize(
    ("ranks", "overrides", "message"),
    [
        (12, "model.experts=64 parallel.ep=6", "parallel.ep=6 does not divide model.experts=64. With 12 ranks, use"),
        (6, "parallel.tp=3", "parallel.tp=3 does not divide model.heads=4"),
        (1, "parallel.tp=2 parallel.ep=4", "With 1 rank, use parallel.tp=1 parallel.ep=1. Or start 4 ranks"),
        (8, "parallel.pp=4 parallel.vp=2", "more stages than model.layers=4"),
        (2, "parallel.vp=2", "parallel.vp=2 needs parallel.pp above 1"),
        (4, "parallel.pp=2 parallel.ep=4", "does not divide the ranks of a pipeline stage"),
        (2, "parallel.pp=2 parallel.stage_layers=[1,2]", "add up to model.layers=4"),
        (3, "model.hidden=192 model.heads=6 model.kv_heads=2 parallel.tp=3", "divides the other"),
    ],
)
def test_an_impossible_layout_is_refused_with_some_that_work(read, ranks, overrides, message):
    config = read(*overrides.split())
    with pytest.raises(UserError, match=re.escape(message)) as refusal:
        check_layout(config.parallel, config.model, ranks)
    for option in re.search(r", use (.*?)\.( Or|$)", str(refusal.value))[1].split(", or "):
        mended = read(*overrides.split(), *option.split())
        check_layout(mended.parallel, mended.model, ranks)


def test_anchors_and_merges_are_read(read):
    entries = "\n  - &a {path: a, weight: 2}\n  - &b {<<: *a, path: b}\n  - {<<: *b, weight: 3}"
    found = read(content=CLEAN.replace(" a.jsonl", entries)).data.train
    assert [(entry.path, entry.weight) for entry in found] == [("a", 2), ("b", 2), ("b", 3)]


NUMBERS = "0|1|2|3|-1|64|0.5|1e-4|1e18|1e99|1e308|1e999|1e-320|nan|.inf|0x10|1_0|²|" + "9" * 5000
WORDS = '|true|null|~|~x|a|/|*|""|"\\0"|"\\ud800"|\udcff|[\udcff]|auto|text|[|{|\''
LISTS = "[]|[[]]|[1]|[0, 0]|[1, 2, 3]|[null]|[{}]|[{path: a}]|[{steps: 1}]|[&a [*a]]|[!!set {a}]|[!!int [1]]|[=]"
MAPPINGS = "{}|{a: 1}|{1: 2}|{[1]: 2}|{null: 1}|{<<: 1}"
VALUES = [value for group in (NUMBERS, WORDS, LISTS, MAPPINGS) for value in group.split("|")]


def fuzz_overrides(kind, seed, rounds):
    random, keys = Random(seed), sorted(set(config_module._keys(kind)))
    for _ in range(rounds):
        chosen = [random.choice(keys) for _ in range(random.choice([1, 1, 2, 3]))]
        chosen = [re.sub(r"^(stages|data.train)\.", r"\1.0.", key) for key in chosen]
        endings = ["", ".0", ".x", ".-1", ".", ".a" * 2000]
        yield [f"{key}{random.choices(endings, [30, 1, 1, 1, 1, 1])[0]}={random.choice(VALUES)}" for key in chosen]


@pytest.mark.parametrize(
    ("kind", "example"), [(Config, "tiny.yaml"), (RLConfig, "tiny-rl.yaml"), (PrepareConfig, "prepare.yaml")]
)
def test_any_override_is_refused_or_gives_a_config_that_reads_back(tmp_path, kind, example):
    accepted = 0
    for overrides in fuzz_overrides(kind, 0, 400):
        try:
            settings = read_config(kind, EXAMPLES / example, overrides)
        except UserError:
            continue
        (tmp_path / "saved.yaml").write_text(config_text(settings))
        assert read_config(kind, tmp_path / "saved.yaml") == settings, overrides
        accepted += 1
    assert accepted


def test_no_command_imports_a_heavy_package_before_its_config_is_read():
    commands = ["train", "rl", "data prepare", "tokenizer train text", "tokenizer serve", "refiner train"]
    script = f"""
import sys
from megatron_ernie.cli.main import app
from megatron_ernie.errors import UserError
for command in {[*commands, "plan --gpus 8"]}:
    try:
        app([*command.split(), {str(EXAMPLES / "tiny.yaml")!r}, "zzz=1"])
    except UserError:
        print("refused")
print(sorted({{"torch", "numpy", "PIL", "av", "pyarrow", "transformers", "grpc", "matplotlib"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "refused\n" * 7 + "[]\n"


def test_the_ablation_model_has_the_papers_size():
    model = read_config(Config, EXAMPLES / "ablation-3b.yaml").model
    assert model.parameters(0, active=True) == pytest.approx(454e6, rel=0.01)
    assert model.parameters(0) == pytest.approx(3.2e9, rel=0.03)


def test_the_reference_page_is_that_of_the_settings():
    docs = EXAMPLES.parent / "docs"
    assert (docs / "configuration.md").read_text() == runpy.run_path(docs / "configuration.py")["page"]() + "\n"
