import base64
import json
from pathlib import Path
from random import Random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from megatron_ernie.data.curation import duplicates, sorting
from megatron_ernie.data.curation.heuristics import text_flaw
from megatron_ernie.data.curation.letters import hash_runs, letters_of
from megatron_ernie.data.curation.minhash import sketch_text, text_similarity
from megatron_ernie.data.curation.settings import HeuristicSettings
from megatron_ernie.errors import UserError
from tests.data.curation.support import OFF, prepare, prose
from tests.data.support import write_jsonl


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("床前明月光，疑是地上霜。举头望明月，低头思故乡。", None),
        ("静夜思" * 2 + "，" + "的一是不了人我在有他这中大来上国个到说们为子和你地出道也时年" * 3, None),
        ("a red bag", None),
        ("苹果", None),
        ("नमस्ते दुनिया, आप कैसे हैं?", None),
        ("for (i = 0; i < n; ++i) {\n\ta[i] += b[i] * (c[i] - 1);\n}", None),
        ("+" + "-" * 70 + "+\n| name | size |\n+" + "=" * 70 + "+", None),
        ("ok", "too short"),
        ("=-=" * 40 + " contents " + "|>" * 40, "mostly symbols"),
        ("Gr\ufffd\ufffde aus K\ufffdln und M\ufffdnchen", "garbled"),
        ("data: " + base64.b64encode(Random(0).randbytes(900)).decode(), "unbroken"),
        ("Buy cheap watches now! " * 50, "repetitive"),
        ("点击这里免费下载。" * 50, "repetitive"),
        ("Some LOREM Ipsum dolor", "blocked phrase"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_heuristics_remove_junk_and_no_language(text, reason):
    flaw = text_flaw(text, letters_of(text), HeuristicSettings(blocked_phrases=["lorem ipsum"]), is_terse=False)
    assert (flaw and flaw[0]) == reason


def test_runs_have_equal_hashes_just_where_they_are_equal_also_across_blocks():
    letters = np.random.default_rng(0).integers(97, 99, 70_000).astype(np.uint32)
    hashes = np.concatenate(list(hash_runs(letters, 16))).tolist()
    runs = [letters[start : start + 16].tobytes() for start in range(len(letters) - 15)]
    assert len(set(runs)) == len(set(hashes)) == len(set(zip(runs, hashes, strict=True)))


@pytest.mark.parametrize("length", [80, 3000])
def test_signatures_estimate_the_jaccard_similarity(length):
    random, errors = Random(0), []
    for _ in range(30):
        letters, shift = "".join(random.choices("abcdefgh", k=2 * length)), random.randrange(length // 2)
        texts = letters[:length], letters[shift : shift + length]
        first, second = ({text[start : start + 15] for start in range(length - 14)} for text in texts)
        estimate = text_similarity(*(sketch_text(letters_of(text), 15)[1] for text in texts))
        errors.append(estimate - len(first & second) / len(first | second))
    assert abs(np.mean(errors)) < 0.02 and np.std(errors) < 0.05


@pytest.mark.parametrize("distinct", [3, 2**64])
def test_sorting_on_disk_is_stable(monkeypatch, tmp_path, distinct):
    monkeypatch.setattr(sorting, "ROWS_IN_MEMORY", 32)
    monkeypatch.setattr(sorting, "_FAN_IN", 4)
    rows = np.random.default_rng(0).integers(distinct, size=(1500, 2), dtype=np.uint64)
    rows[:, 1] = np.arange(len(rows))
    blocks = list(sorting.sort_rows(np.array_split(rows, 17), tmp_path))
    assert np.concatenate(blocks).tolist() == sorted(rows.tolist())
    assert max(map(len, blocks)) <= 32


def test_the_first_copy_stays_however_the_work_is_divided(monkeypatch):
    monkeypatch.setattr(sorting, "ROWS_IN_MEMORY", 16)
    monkeypatch.setattr(duplicates, "PARTITION_KEYS", 150)
    one, two, *others = prose(10)
    sums = ["The sum of 12 and 30 is 42.", "The sum of 12 and 31 is 43."]
    files = [
        write_jsonl(Path("z.jsonl"), [one, *others, "", two, one, *sums]),
        write_jsonl(Path("a.jsonl"), ["Read this: " + two.upper(), one, sums[0]]),
    ]
    removed = prepare(files, chunk_bytes=900)
    assert {where: (line["step"], line["detail"]) for where, line in removed.items()} == {
        "z.jsonl, line 12": ("exact duplicates", "z.jsonl, line 1"),
        "a.jsonl, line 1": ("near duplicates", "z.jsonl, line 11"),
        "a.jsonl, line 2": ("exact duplicates", "z.jsonl, line 1"),
        "a.jsonl, line 3": ("exact duplicates", "z.jsonl, line 13"),
    }
    report = json.loads(Path("out/report.json").read_text())
    assert (report["documents"], report["kept"], report["steps"]["exact duplicates"]["removed"]) == (16, 12, 3)
    assert report["files"]["a.jsonl"] == {"documents": 3, "kept": 0}


def test_questions_and_solutions_are_found_but_not_short_choices(caplog):
    question, short = (
        "Which gas makes up most of the air that we breathe in every single day?",
        "中国最长的河流叫什么名字？",
    )
    solution = "Dry air holds about 78 percent nitrogen, 21 percent oxygen and a little argon."
    choice = "None of the answers above is correct here"
    tasks = [
        {"question": question, "choices": [choice], "why": {"text": solution}},
        {"prompt": short},
        {"prompt": "1+1?"},
    ]
    Path("tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    other = "A train leaves the station at noon and travels north at sixty miles an hour."
    pyarrow.parquet.write_table(pyarrow.table({"problem": [other]}), "tasks.parquet")
    texts = [
        "Q1. WHICH GAS makes-up most of the air, that we breathe in every single day",
        f"As we know: {solution}",
        "问：中国 最长的河流,叫什么名字? 答：长江。",
        f"{other} When?",
        f"{choice}, she said.",
        "中国最长的河流叫什么，他不知道。",
    ]
    removed = prepare(write_jsonl(Path("a.jsonl"), texts), **OFF, decontamination={"benchmarks": "tasks.*"})
    places = ["tasks.jsonl, line 1", "tasks.jsonl, line 1", "tasks.jsonl, line 2", "tasks.parquet, row 1"]
    assert {where: line["detail"] for where, line in removed.items()} == {
        f"a.jsonl, line {number}": place for number, place in enumerate(places, 1)
    }
    assert "1 items have under 30 letters" in caplog.text


def test_a_benchmark_with_nothing_to_look_for_is_refused():
    write_jsonl(Path("sums.jsonl"), ["1+1?"], key="prompt")
    with pytest.raises(UserError, match=r"no item of sums\.jsonl has 30 letters"):
        prepare(write_jsonl(Path("a.jsonl"), prose(2)), decontamination={"benchmarks": "sums.jsonl"})
