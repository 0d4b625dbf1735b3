"""A launch's corpus, indexed, as a stream for each stage."""

from contextlib import ExitStack

import torch

from megatron_ernie.data.corpus import Corpus
from megatron_ernie.data.indexing.encoded import Encoders
from megatron_ernie.data.streaming.stream import Stream
from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.bundle import Tokenizers
from megatron_ernie.tokenizers.service.connection import connect
from megatron_ernie.training.launch.plan import Plan
from megatron_ernie.training.recipe import Stage


class Streams:
    """`train` and `valid` go by the stage's number. Connections to services last until `resources` close."""

    def __init__(self, plan: Plan, corpus: Corpus, tokenizers: Tokenizers, resources: ExitStack) -> None:
        self.plan, model = plan, plan.config.model
        with plan.world.together():
            encoders = _encoders(plan, tokenizers, resources)
            self.data = data = corpus.index(tokenizers, plan.display.working, encoders, model.frame_window)
            self.train = {stage.number: self._train_stream(stage) for stage in plan.stages}
            self.valid = {stage.number: data.valid_stream(stage.seq_len, model.mtp_depth) for stage in plan.stages}
        contents = {"the content of data.train": data.fingerprint, "the content of data.valid": data.valid_fingerprint}
        plan.world.agree(contents, "Give all nodes the same files.")

    def describe(self) -> list[str]:
        """A line for each stage and, in a mixture, for each class."""
        stages, now, tokens, lines = self.plan.recipe.stages, self.plan.stages[0], self.data.train_tokens, []
        for stage in stages:
            name = f"Stage {stage.number}: " * (len(stages) > 1)
            size = f"{'up to ' * bool(stage.ramp)}{stage.global_batch * stage.seq_len:,} tokens"
            epochs = f"{stage.positions / tokens:,.2f} epochs of {tokens:,} tokens"
            lines.append(f"{name}{len(stage.steps):,} steps of {size}, or {epochs}")
        classes = self.data.describe(now.seq_len, now.mixture)
        return lines + [f"  {line}" for line in classes if len(classes) > 1]

    def _train_stream(self, stage: Stage) -> Stream:
        config, stages = self.plan.config, self.plan.recipe.stages
        earlier = [(each.positions, each.seq_len, each.mixture) for each in stages[: stage.number]]
        longest = max(each.seq_len for each in stages)
        try:
            return self.data.train_stream(
                stage.seq_len, config.model.mtp_depth, config.run.seed, stage.mixture, earlier, longest
            )
        except UserError as error:
            raise UserError(f"stages.{stage.number}: " * bool(config.stages) + str(error)) from error


def _encoders(plan: Plan, tokenizers: Tokenizers, resources: ExitStack) -> Encoders | None:
    """Only the first rank of each replica loads data. It tokenizes on its own device, where no service does."""
    if plan.mesh(torch.device("meta")).replica.index:
        return None
    for kind, tokenizer in tokenizers.media().items():
        if not getattr(plan.config.services, kind):
            tokenizer.to(plan.device)
    return resources.enter_context(connect(plan.config.services, tokenizers))
