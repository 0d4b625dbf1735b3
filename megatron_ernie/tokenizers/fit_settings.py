"""What the training of a vision tokenizer, an audio codec and a refiner have in common."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from megatron_ernie.settings import Settings

MAY_CHANGE = ("checkpoint_every", "valid_every", "valid_items")
"""Keys that leave the steps already taken as they were."""


class FitSettings(Settings):
    """A network's training, by AdamW."""

    steps: PositiveInt = 4000
    """Optimizer steps."""
    global_batch: PositiveInt = 16
    """Items in a step, over all ranks. It need not divide by anything."""
    lr: PositiveFloat = 1e-3
    """The peak learning rate."""
    warmup_steps: NonNegativeInt = 100
    """Steps of linear rise."""
    decay_fraction: float = Field(default=0.5, ge=0, le=1)
    """The last part of the steps, over which the rate decays."""
    checkpoint_every: PositiveInt = 500
    """Steps between checkpoints."""
    valid_every: PositiveInt = 500
    """Steps between validations. The last step is validated too."""
    valid_items: PositiveInt = 256
    """The most items to validate on."""
