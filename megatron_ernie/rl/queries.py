"""The run's queries: their order, what is known about each, and their hints (AHRL)."""

import math
from collections.abc import Sequence

from pydantic import BaseModel

from megatron_ernie.data.draws import draw, shuffled
from megatron_ernie.data.reading.tasks import Task
from megatron_ernie.errors import UserError
from megatron_ernie.inference.prompt import Prompt, Reader
from megatron_ernie.inference.request import Request
from megatron_ernie.rl.rollout import Group, Rollout
from megatron_ernie.rl.settings import HintSettings, RLConfig
from megatron_ernie.rl.tasks import Query

LEAST_PASS_RATE = 0.05
"""Without a floor, the hints of a query that was never solved would never end."""
MEMORY = 0.5
"""How much of a query's recent accuracy each visit keeps."""


class Progress(BaseModel):
    """What a checkpoint holds of the queries. Rollouts under way are not kept: they are sampled again."""

    started: int = 0
    """How many of the run's order have been started."""
    waiting: list[int] = []
    """Those of them that are yet to be trained on, in the buffer's order."""
    accuracy: dict[int, float] = {}
    """By task, over its recent visits without a hint."""
    pass_rates: list[float] = []
    """With hints, that of the first model on each task."""


def hint_share(settings: HintSettings, steps_done: int, pass_rate: float) -> float:
    return settings.share * math.exp(-settings.decay * steps_done * max(pass_rate, LEAST_PASS_RATE))


class Queries:
    def __init__(self, queries: Sequence[Query], reader: Reader, config: RLConfig, progress: Progress) -> None:
        self.queries, self.reader, self.config, self.progress = queries, reader, config, progress

    def check(self, queries: Sequence[Query]) -> None:
        """Refuse a prompt that is too long now, and not when its turn comes. Media are read only then."""
        for task in (query.task for query in queries):
            self.prompt(task._replace(inputs=()))
        if self.config.rl.hints.share and not any(query.task.solution for query in self.queries):
            raise UserError("rl.hints.share is set, but no task in data.train has a solution to hint at. Remove it.")

    def task_number(self, number: int) -> int:
        """The task at a place in the run's order. Each epoch has its own."""
        epoch, place = divmod(number, len(self.queries))
        return shuffled(place, len(self.queries), draw(self.config.run.seed, "queries", epoch))

    def group(self, number: int) -> Group:
        """For training."""
        query = self.queries[index := self.task_number(number)]
        prompt, hint = self.prompt(query.task), list[int]()
        if self.config.rl.hints.share:
            steps_done = number // self.config.train.global_batch
            share = hint_share(self.config.rl.hints, steps_done, self.progress.pass_rates[index])
            hint = self._hint(query.task, share)[: self.config.train.seq_len - prompt.length]
        hinted, text = prompt._replace(ids=prompt.ids + hint), self.reader.stored.tokenizer.decode(hint)
        return Group(number, self._rollouts(query, hinted, self.config.rl.group, "train", number, text), len(hint))

    def trial(self, query: Query, number: int, samples: int) -> Group:
        """For measuring: without a hint, and with the same noise every time."""
        return Group(number, self._rollouts(query, self.prompt(query.task), samples, "trial", number))

    def note(self, group: Group) -> float:
        """Take in a visit, and return the query's recent accuracy. What is solved with a hint is not yet mastered."""
        known, index = self.progress.accuracy, self.task_number(group.number)
        if group.scored and not group.hint:
            known[index] = MEMORY * known.get(index, group.accuracy) + (1 - MEMORY) * group.accuracy
        return known.get(index, 0.0)

    def prompt(self, task: Task) -> Prompt:
        try:
            # A reader keeps all media that it has read, so those get one of their own.
            reader = Reader(self.reader.stored) if task.inputs else self.reader
            return reader.prompt(Request(task.prompt_ids(reader.stored.tokenizer), inputs=task.inputs))
        except UserError as error:
            raise UserError(f"{task.where}: {error} In ernie rl, that length is train.seq_len.") from error

    def _hint(self, task: Task, share: float) -> list[int]:
        texts = [task.solution, task.before_answer()]
        ids, (whole, safe) = self.reader.stored.tokenizer.encode(texts)
        return list(map(int, ids[whole : whole + min(safe, int(share * whole))]))

    def _rollouts(
        self, query: Query, prompt: Prompt, count: int, purpose: str, number: int, hint: str = ""
    ) -> list[Rollout]:
        first = draw(self.config.run.seed, purpose, number)
        return [Rollout(query, prompt, first + member, text=hint) for member in range(count)]
