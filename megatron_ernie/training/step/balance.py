"""The loss balance, which brings the modalities' losses to one range."""

from collections.abc import Mapping
from statistics import fmean

from megatron_ernie.training.settings import BalanceSettings


class LossBalance:
    def __init__(self, settings: BalanceSettings) -> None:
        self.settings = settings
        self.running: dict[str, float] = {}
        """The running loss of each modality that has had a target."""

    def weight(self, modality: str) -> float:
        """The mean of the running losses over this modality's own, within bounds."""
        if modality not in self.running:
            return 1.0
        bound, own, mean = self.settings.bound, self.running[modality], fmean(self.running.values())
        return min(max(mean / own, 1 / bound), bound) if own else bound

    def update(self, losses: Mapping[str, float]) -> None:
        """Take in the losses of the modalities that had a target in this step."""
        for modality, loss in losses.items():
            before = self.running.get(modality, loss)
            self.running[modality] = before + (1 - self.settings.decay) * (loss - before)
