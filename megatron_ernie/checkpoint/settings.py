"""The `checkpoint` section of the config."""

from pydantic import PositiveFloat, PositiveInt

from megatron_ernie.settings import Settings


class CheckpointSettings(Settings):
    """When to save. A run also saves at its end and at `train.stop_at`."""

    every: PositiveInt = 500
    """Steps between checkpoints."""
    keep: PositiveInt | None = 3
    """How many of the newest to keep. Null keeps all."""
    timeout_minutes: PositiveFloat = 60
    """How long training waits for a save to end before it gives up on the storage."""
