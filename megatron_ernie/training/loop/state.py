"""All that a checkpoint holds, and saving it."""

from collections.abc import Mapping

from megatron_ernie.checkpoint.manifest import Manifest, Position
from megatron_ernie.checkpoint.saver import Saver
from megatron_ernie.training.launch.launch import Launch


class State:
    """The trainer and the run's position. Whenever a step has ended, they may be saved."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.plan = launch, launch.plan
        self.trainer, self.position = launch.build_trainer(), launch.start
        boxes, folder, settings = self.trainer.state(False), self.plan.folder, self.plan.config.checkpoint
        self.saver = Saver(folder.checkpoints, boxes, launch.tokenizers, self.plan.world, settings, folder.mark_saved)
        self.saved_step = self.position.step
        self.has_learned = False
        """Whether the weights have changed since that step."""

    def after(self, position: Position) -> Position:
        """One step further in the data. A run that is made longer does not go back to an earlier vision tokenizer."""
        step, recipe, vision = position.step + 1, self.plan.recipe, self.plan.config.model.vision
        stage = recipe.stage_at(step)
        samples = stage.batch_size(step) + (position.samples if step > stage.steps.start else 0)
        level = max(position.vision_level, recipe.vision_level(step, len(vision.bits))) if vision else 0
        return position.model_copy(update={"step": step, "samples": samples, "vision_level": float(level)})

    def advance(self) -> None:
        """Past a step, be it taken or skipped."""
        self.position = self.after(self.position)

    def count_learned(self, tokens: int) -> None:
        learned = {"tokens": self.position.tokens + tokens, "running_losses": dict(self.trainer.balance.running)}
        self.position, self.has_learned = self.position.model_copy(update=learned), True

    def save(self, notes: Mapping[str, str]) -> None:
        """In the background, unless this step is saved already. `notes` are further files, as text by name."""
        if self.position.step > self.saved_step:
            self.saver.save(self._manifest(), notes)
            self.saved_step, self.has_learned = self.position.step, False

    def _manifest(self) -> Manifest:
        plan, stage = self.plan, self.plan.recipe.stage_at(self.position.step)
        lengths = [each.seq_len for each in plan.recipe.stages[: stage.number + 1]]
        return Manifest(
            position=self.position.model_copy(update={"skipped_updates": int(self.trainer.skipped)}),
            model=plan.config.model,
            vocab_size=plan.vocab_size,
            stream=self.launch.stream_name,
            earlier_positions=plan.recipe.positions_before(stage),
            seq_len=stage.seq_len,
            max_length=max(*lengths, plan.source.max_length if plan.source else 0),
            frozen=plan.config.train.freeze,
            expert_use=self.trainer.routers.use.tolist(),
        )
