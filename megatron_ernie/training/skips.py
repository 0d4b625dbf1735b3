"""Steps whose loss or gradient is not finite: a few are skipped, and more in a row end the training."""

import logging

from megatron_ernie.errors import UserError

log = logging.getLogger(__name__)


class Skips:
    def __init__(self, allowed: int, remedy: str) -> None:
        self.allowed, self.remedy, self.in_a_row = allowed, remedy, 0

    def count(self, step: int, metrics: dict[str, float]) -> None:
        """Take in a step, which was skipped if its `metrics` say so."""
        self.in_a_row = self.in_a_row + 1 if metrics["skipped"] else 0
        sizes = f"its loss is {metrics['loss']:.4g} and its gradient norm {metrics['grad_norm']:.4g}"
        if self.in_a_row > self.allowed:
            raise UserError(
                f"the training diverged at step {step - self.allowed}. Step {step} is past train.max_skipped="
                f"{self.allowed}: {sizes}. The checkpoints are intact. {self.remedy}"
            )
        if self.in_a_row:
            log.warning("step %d is skipped: %s.", step, sizes)
