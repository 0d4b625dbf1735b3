import math
import re

import pytest

from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.data.reading.tasks import Task
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.inference.prompt import Reader
from megatron_ernie.rl.experience import Response, pack
from megatron_ernie.rl.pools import Sample
from megatron_ernie.rl.queries import Progress, Queries
from megatron_ernie.rl.rewards import exact, match
from megatron_ernie.rl.tasks import Tasks


@pytest.fixture
def queries(rl_job, text_model):
    def queries(pass_rate, *overrides):
        rl_job.write([{"prompt": "?", "solution": "abcdefghijklmnop 42", "answer": "42"}])
        config = rl_job.config("train.global_batch=1", *overrides)
        progress = Progress(pass_rates=[pass_rate])
        return Queries(Tasks(config.data).train, Reader(open_model(text_model)), config, progress)

    return queries


@pytest.mark.parametrize(("pass_rate", "rate"), [(0.5, 0.5), (0, 0.05)])
def test_hints_fade_with_the_pass_rate_and_always_end(queries, pass_rate, rate):
    hinted = queries(pass_rate, "rl.hints={share: 0.8, decay: 2}")
    hints = [hinted.group(step).hint for step in range(40)]
    assert hints == [int(19 * 0.8 * math.exp(-2 * step * rate)) for step in range(40)]
    assert hints[-1] == 0


def test_a_hint_stops_before_the_answer_and_is_neither_trained_nor_given_in_validation(queries):
    hinted = queries(0, "rl.hints.share=1")
    rollout, decode = hinted.group(0).rollouts[0], hinted.reader.stored.tokenizer.decode
    assert decode(rollout.prompt.ids) == "?abcdefghijklmnop "
    rollout.add_sample(Sample([5, 6], [-1, -1], None, "", False))
    batch = pack([Response(rollout, 1, False)], 40, 1)
    assert batch.targets[batch.weights > 0].tolist() == [5, 6]
    assert decode(hinted.trial(hinted.queries[0], 0, 1).rollouts[0].prompt.ids) == "?"


@pytest.mark.parametrize(
    ("solution", "answer", "safe"),
    [
        ("15+10=25\n25-20=5", "5", "15+10=25\n25-20="),
        ("It is $1,250.", "1250", "It is $"),
        ("So, yes.", "Yes", "So, "),
        ("6*3=18", "18.0", "6*3="),
        ("Half is $0.50.", ".5", "Half is $"),
        ("Both fail, so B.", "B", "Both fail, so "),
    ],
)
def test_the_answer_is_found_however_it_is_spelled(solution, answer, safe):
    assert Task("?", answer, "", solution).before_answer() == safe


def test_the_environment_and_the_reward_read_on_from_the_hint(rl_job):
    rl_job.write([{"prompt": "?", "solution": "<calc>6*7</calc> 42", "answer": "42"}])
    with rl_job.open("rl.environment=calculator", "rl.reward=match", "rl.hints.share=0.45", "train.seq_len=60") as run:
        controller, (rollout, *_) = run.coach.controller, run.coach.queries.group(0).rollouts
        controller._sampled(rollout, Sample([5], [-1], None, "7</calc>", True))
        controller.advance()
    assert rollout.text == "<calc>6*7</calc><result>42</result>"


def test_recent_accuracy_follows_the_visits_without_a_hint(queries):
    plain, seen = queries(0), []
    for rewards, hint in (([1, 1, 1, 1], 3), ([1, 0, 0, 0], 0), ([1, 1, 1, 0], 0)):
        group = plain.group(0)
        group.hint = hint
        for rollout, reward in zip(group.rollouts, rewards, strict=True):
            rollout.reward = reward
        seen.append(plain.note(group))
    assert seen == [0, 0.25, 0.5]


def test_match_reads_the_final_number_and_exact_the_whole_text():
    task, responses = {"prompt": "?", "answer": "1250"}, (" 1250\n", "So 1,250.0", "1250 or 3")
    assert [(match(each, task), exact(each, task)) for each in responses] == [(1, 1), (1, 0), (0, 0)]


def test_synthetic_problems_are_right_and_leave_out_the_validation_files_in_any_order(rl_job):
    rl_job.write([{"prompt": "What is 3 + 4?", "answer": "7"}])
    tasks = [each.task for each in Tasks(DataSettings(train="builtin:arithmetic", valid="tasks.jsonl")).train]
    assert {"3+4=?", "4+3=?", "3+5=?", "4-3=?"} & {task.prompt for task in tasks} == {"3+5=?", "4-3=?"}
    for task in tasks[:500]:
        assert re.fullmatch(r"[-+*/\d]+=\?", task.prompt)
        assert eval(task.prompt[:-2]) == int(task.answer)
        assert task.is_solved_by(task.solution)
