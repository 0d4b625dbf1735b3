"""The controller, which moves each rollout between the samplers and the CPU workers until it has its reward."""

import logging
from collections.abc import Iterable, Sequence
from itertools import count

from megatron_ernie.errors import UserError
from megatron_ernie.rl.pools import Call, Failure, Sample, Samplers, Turn, Workers
from megatron_ernie.rl.rewards import function_path
from megatron_ernie.rl.rollout import Group, Rollout
from megatron_ernie.rl.settings import RLConfig
from megatron_ernie.tokenizers.text import TextTokenizer

log = logging.getLogger(__name__)


class Controller:
    def __init__(self, config: RLConfig, tokenizer: TextTokenizer, samplers: Samplers, workers: Workers) -> None:
        self.settings, self.length, self.tokenizer = config.rl, config.train.seq_len, tokenizer
        self.samplers, self.workers, self.keys = samplers, workers, count()
        self.reward = function_path("rl.reward", self.settings.reward)
        self.environment = self.settings.environment and function_path("rl.environment", self.settings.environment)
        self.sampling: dict[int, Rollout] = {}
        self.replying: dict[int, Rollout] = {}
        self.scoring: dict[int, Rollout] = {}
        self.failures = 0
        """Since the last `finish`."""

    def start(self, groups: Iterable[Group]) -> None:
        self._sample(rollout for group in groups for rollout in group.rollouts)

    def advance(self) -> None:
        """Take in what has ended, and hand out the work that follows from it."""
        for key, sample in self.samplers.poll().items() if self.sampling else ():
            self._sampled(self.sampling.pop(key), sample)
        self._hear(list(self.replying))

    def finish(self, groups: Sequence[Group]) -> None:
        """Until these have their rewards. Other rollouts go on meanwhile."""
        rollouts = {rollout for group in groups for rollout in group.rollouts}
        unwritten = list(rollouts)
        while unwritten:
            if unwritten[-1].written:
                unwritten.pop()
            else:
                self.advance()
        while needed := [key for key, rollout in self.scoring.items() if rollout in rollouts]:
            self._hear(needed)
        if not any(group.scored for group in groups):
            raise UserError("no response got a reward, for the reasons above. Mend the function, and run again.")
        self.failures = 0

    def _sample(self, rollouts: Iterable[Rollout]) -> None:
        turns: dict[int, Turn] = {}
        for rollout in rollouts:
            self.sampling[key := next(self.keys)] = rollout
            turns[key] = rollout.next_turn(self.settings.max_tokens)
        self.samplers.submit(turns)

    def _sampled(self, rollout: Rollout, sample: Sample) -> None:
        rollout.add_sample(sample)
        may_go_on = rollout.turns < self.settings.turns and len(rollout.own) < self.settings.max_tokens
        if self.environment and sample.calls and may_go_on:
            self._ask(self.replying, rollout)
        else:
            self._score(rollout)

    def _score(self, rollout: Rollout) -> None:
        rollout.written = True
        self._ask(self.scoring, rollout)

    def _call(self, rollout: Rollout) -> Call:
        if self.environment and not rollout.written:
            return Call(self.environment, rollout.last_turn, rollout.query.record)
        return Call(self.reward, rollout.text, rollout.query.record)

    def _ask(self, open_calls: dict[int, Rollout], rollout: Rollout) -> None:
        open_calls[key := next(self.keys)] = rollout
        self.workers.submit(key, self._call(rollout))

    def _hear(self, needed: Sequence[int]) -> None:
        for key, answer in self.workers.poll(needed).items() if needed else ():
            rollout = (self.scoring if key in self.scoring else self.replying).pop(key)
            if isinstance(answer, Failure):
                self._fail(rollout, answer.reason)
            elif isinstance(answer, str) == rollout.written:
                self._fail(rollout, f"it returned {answer!r:.80}, not {'a number' if rollout.written else 'text'}")
            elif isinstance(answer, str):
                self._reply(rollout, answer)
            else:
                rollout.reward = answer

    def _reply(self, rollout: Rollout, text: str) -> None:
        ids = self.tokenizer.encode([text])[0].tolist()
        if rollout.positions + len(ids) < self.length:
            rollout.add_reply(text, ids)
            self._sample([rollout])
        else:
            self._score(rollout)

    def _fail(self, rollout: Rollout, reason: str) -> None:
        call, where = self._call(rollout), rollout.query.task.where
        what = f"{call.function} failed on {where}, given {call.text!r:.80}: {reason}."
        rollout.written, self.failures = True, self.failures + 1
        if self.failures > self.settings.max_failures:
            raise UserError(
                f"{what} That makes more than rl.max_failures={self.settings.max_failures} in one step. Mend the "
                "function, and run the same command again."
            )
        log.warning("%s That response is left out.", what)
