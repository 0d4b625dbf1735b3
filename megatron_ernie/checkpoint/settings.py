"""The `checkpoint` section of the config."""

from pydantic import PositiveFloat, PositiveInt

from megatron_ernie.settings import Settings


class CheckpointSettings(Settings):
    """When to save. A run also saves at its end, and when it is stopped."""

    every: PositiveInt = 500
    """Steps between checkpoints."""
    keep: PositiveInt | None = 3
    """How many of the newest to keep. Null keeps all."""
    keep_every: PositiveInt | None = None
    """Also save at the multiples of this many steps, and keep those checkpoints for good."""
    timeout_minutes: PositiveFloat = 60
    """How long a save may take before training gives up on the storage."""

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 or self.keeps_for_good(step)

    def keeps_for_good(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0
