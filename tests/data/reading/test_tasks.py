import gzip
import json

import pytest

from megatron_ernie.data.reading.tasks import Task, holds_tasks, read_tasks
from megatron_ernie.errors import UserError

LINE = '{"prompt": "1+1=? ", "answer": "2"}\n'


@pytest.mark.parametrize(
    "response, answer",
    [
        ("12+9=21\n21+7=28", "28"),
        ("So it is 6+1=7 years old.\n\n", "7"),
        ("It costs $1,250.50.", "1250.5"),
        ("18.00", "18"),
        ("1000", "1,000"),
        ("3-8=-5", "-5"),
        ("答案是-5。", "-5"),
        ("80-42", "42"),
        ("about .5", "0.5"),
        ("It is 1/2", "1/2"),
        ("3,4,5", "5"),
        ("2+2=4\n#### 4\n\nWhat is 3+3?", "4"),
        ("#### Step 1\n2+2=4", "4"),
        ("**Answer:** 4\nAnswer: 5", "4"),
        ("Let me think.\n Paris \n", "Paris"),
        ("It is in France. answer: Paris\nNext question", "Paris"),
    ],
)
def test_a_response_that_ends_in_the_answer_solves_the_task(response, answer):
    assert Task("?", answer, "").is_solved_by(response)


@pytest.mark.parametrize(
    "response, answer",
    [
        ("", "0"),
        ("none", "0"),
        ("28 or 29", "28"),
        ("128", "28"),
        ("280", "28"),
        ("2.8", "28"),
        ("0.28", "28"),
        (".28", "28"),
        ("=-28", "28"),
        ("1/2", "2"),
        ("1,000", "0"),
        ("Answer: unknown\n28", "28"),
        ("paris", "Paris"),
        ("Not Paris", "Paris"),
    ],
)
def test_a_near_miss_does_not(response, answer):
    assert not Task("?", answer, "").is_solved_by(response)


def test_the_reference_solutions_of_real_tasks_solve_them(sample_data):
    path = sample_data / "tasks" / "arithmetic-valid.jsonl"
    solutions = [json.loads(line)["solution"] for line in path.read_text().splitlines()]
    solved = [task.is_solved_by(solution) for task, solution in zip(read_tasks(path), solutions, strict=True)]
    assert solved == [True] * 328


def test_tasks_are_read_as_people_save_them(tmp_path):
    path = tmp_path / "a.jsonl.gz"
    lines = ["\ufeff" + LINE.strip(), "", '{"answer": 7, "prompt": "b", "id": 1}', '{"prompt": "c", "answer": " x "}']
    path.write_bytes(gzip.compress("\r\n".join(lines).encode()))
    expected = [("1+1=? ", "2", f"{path}, line 1"), ("b", "7", f"{path}, line 3"), ("c", "x", f"{path}, line 4")]
    assert list(read_tasks(path)) == [Task(*each) for each in expected]


@pytest.mark.parametrize(
    "line, cause",
    [
        ('{"prompt": "a"', "is not valid JSON.*prompt.*answer"),
        ('{"question": "a", "answer": "b"}', "has no key 'prompt'.*question"),
        ('{"prompt": "a"}', "has no key 'answer'"),
        ('{"prompt": ["a"], "answer": "b"}', "'prompt' is .*not a string"),
        ('{"prompt": "a", "answer": null}', "'answer' is null"),
        ('{"prompt": "a", "answer": NaN}', "'answer' is NaN"),
        ('{"prompt": "a", "answer": true}', "'answer' is true"),
        ('{"prompt": "a", "answer": " "}', "'answer' is empty"),
        ('{"prompt": "a", "answer": "1+1\\n#### 2"}', "several lines"),
    ],
)
def test_a_flaw_is_named_with_its_file_and_line(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(LINE + line)
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2.*{cause}"):
        list(read_tasks(tmp_path / "a.jsonl"))


def test_a_file_that_training_reads_as_text_is_not_tasks(tmp_path):
    for name in ("a.jsonl", "a.txt"):
        (tmp_path / name).write_text(LINE)
    assert holds_tasks(tmp_path / "a.jsonl", "text")
    assert not holds_tasks(tmp_path / "a.jsonl", "prompt")
    assert not holds_tasks(tmp_path / "a.txt", "text")
