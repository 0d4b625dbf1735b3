"""The default steps on real English and Chinese, among which copies and benchmark passages are planted."""

import re
from pathlib import Path
from random import Random

import pytest

from megatron_ernie.data.reading import builtin
from tests.data.curation.support import lines_of, prepare
from tests.data.support import write_jsonl

PLANTED = 200
HEADERS = {
    "en": "Posted by admin on March {0}, 2019 | Filed under Stories | {0} comments\n\n",
    "zh": "来源：文学网 2019年3月{0}日\n",
}


def units(text, language):
    """Words with the blanks after them, or characters."""
    return re.findall(r"\S+\s*", text) if language == "en" else list(text)


def near_copy(text, language, vocabulary, number, random):
    """Each of the seven combinations of changed words, a header and a cut end, in turn."""
    edits, parts = number % 7 + 1, units(text, language)
    if edits & 1:
        for place in random.sample(range(len(parts)), max(1, round(len(parts) * random.uniform(0.01, 0.03)))):
            parts[place] = random.choice(vocabulary)
    if edits & 2:
        parts = parts[: round(len(parts) * random.uniform(0.85, 0.95))]
    return HEADERS[language].format(number % 28 + 1) * bool(edits & 4) + "".join(parts)


def restyled(passage, number):
    styles = [
        passage,
        passage.upper(),
        re.sub(r"[^\w\s]", "", passage),
        re.sub(r"(.{17})", "\\1\n  ", passage),
        passage.translate(str.maketrans("，。“”’,", ',.""\'，')),
    ]
    return styles[number % len(styles)]


@pytest.mark.parametrize("language", ["en", "zh"])
def test_planted_copies_and_benchmark_passages_go_and_clean_documents_stay(sample_data, language):
    random = Random(0)
    clean, held_out = (
        [each["text"] for each in lines_of(sample_data / f"{split}/{language}.jsonl")] for split in ("train", "valid")
    )
    vocabulary = units("".join(clean[:50]), language)
    originals = random.sample(clean, PLANTED)
    copies = [near_copy(text, language, vocabulary, number, random) for number, text in enumerate(originals)]

    # The hosts appear nowhere else, so only decontamination has a reason to remove them.
    hosts = [
        clean.pop(clean.index(text)) for text in random.sample([each for each in clean if each not in originals], 100)
    ]
    benchmarks = [sample_data / f"valid/{language}.jsonl", sample_data / "tasks/gsm8k-valid.jsonl"]
    questions = [task["prompt"] for task in lines_of(benchmarks[1])]
    quoting = []
    for number, host in enumerate(hosts):
        parts = units(random.choice(held_out), language)
        start = random.randrange(max(1, len(parts) - 30))
        passage = questions[number] if number % 4 == 0 else "".join(parts[start : start + 30])
        cut = random.randrange(len(host))
        quoting.append(f"{host[:cut]} {restyled(passage, number)} {host[cut:]}")

    groups = {"clean": clean, "copies": copies, "quoting": quoting}
    files = [write_jsonl(Path(f"{name}.jsonl"), texts) for name, texts in groups.items()]
    removed = prepare(files, data={"dropout_variants": 1}, decontamination={"benchmarks": list(map(str, benchmarks))})

    def share(name, step=""):
        return sum(where.startswith(name) and step in line["step"] for where, line in removed.items()) / len(
            groups[name]
        )

    shares = share("copies", "duplicates"), share("quoting", "decontamination"), share("clean")
    print("{}: removed {:.1%} of copies, {:.1%} of quotations, {:.2%} of clean documents".format(language, *shares))
    assert shares[0] >= 0.95 and shares[1] >= 0.95 and shares[2] < 0.01


def test_code_and_labels_in_any_script_stay(sample_data):
    code = [text for name, text in builtin.documents() if name.endswith(".py") and text.strip() and len(text) < 12_000]
    # The library has true copies: a package's one comment, and the stubs of sre_compile and its kin.
    code = [text for text in dict.fromkeys(code) if "{__name__!r} is deprecated" not in text]
    saved = sample_data / "as_saved"
    files = [write_jsonl(Path("code.jsonl"), code), saved / "emoji_escapes.jsonl", saved / "bom.jsonl"]
    removed = prepare(files, data={"dropout_variants": 1})
    print(f"removed {len(removed)} of {len(code)} modules")
    assert all(where.startswith("code") for where in removed) and len(removed) < 0.01 * len(code)
