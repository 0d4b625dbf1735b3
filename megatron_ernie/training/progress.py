"""What the user sees of a run: a bar on a terminal, and plain lines in a log file."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from megatron_ernie.sequence.shapes import MODALITIES

SECONDS_BETWEEN_LINES = 10


class Display:
    """A silent one serves the ranks that do not lead."""

    def __init__(self, silent: bool) -> None:
        self.console = Console(quiet=silent, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self.has_bar = self.console.is_terminal and not silent
        text = TextColumn("{task.description}", markup=False)
        columns = BarColumn(20), TaskProgressColumn(), TimeRemainingColumn(), text
        self.bar = Progress(
            *columns, console=self.console, transient=True, disable=not self.has_bar, refresh_per_second=4
        )
        self.task, self.activity = self.bar.add_task("", total=1), ""
        self.last_line = time.monotonic()

    def __enter__(self) -> Self:
        if self.has_bar:
            self.bar.start()
            self.console.show_cursor()  # Or a process that is killed would leave the terminal without one.
        return self

    def __exit__(self, *_: object) -> None:
        if self.has_bar:
            self.bar.stop()

    def say(self, line: str) -> None:
        self.console.print(line)
        self.last_line = time.monotonic()

    def working(self, activity: str, share: float) -> None:
        self._advance(activity, share, activity, f"{activity}: {share:.0%}")

    def step(self, metrics: dict[str, float], last_step: int) -> None:
        line = f"step {metrics['step']}/{last_step}  {_outcome(metrics)}"
        if "valid/loss" in metrics:
            self.say(f"{line}  validation loss {_losses(metrics, 'valid/loss')}")
        elif "valid/accuracy" in metrics:
            self.say(f"{line}  validation accuracy {metrics['valid/accuracy']:.1%}")
        elif metrics["step"] == last_step or self.activity != "training":
            self.say(line)
        self._advance("training", metrics["step"] / last_step, line, line)

    def fitting(self, phase: str, metrics: dict[str, float], last_step: int) -> None:
        """A step of a tokenizer or a refiner."""
        outcome = "skipped" if "skipped" in metrics else f"loss {metrics['loss']:.4f}  lr {metrics['lr']:.1e}"
        line = f"{phase}: step {metrics['step']}/{last_step}  {outcome}"
        valid = [f"{name} {value:.4g}" for name, value in metrics.items() if name.startswith("valid/")]
        if valid or metrics["step"] == last_step or self.activity != phase:
            self.say("  ".join([line, *valid]))
        self._advance(phase, metrics["step"] / last_step, line, line)

    def _advance(self, activity: str, share: float, beside_bar: str, line: str) -> None:
        if activity != self.activity:
            self.bar.reset(self.task, completed=share)  # type: ignore[arg-type]
            self.activity = activity
        self.bar.update(self.task, completed=share, description=beside_bar)
        if not self.has_bar and time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES:
            self.say(line)


def _outcome(metrics: dict[str, float]) -> str:
    if "skipped" in metrics:
        return "skipped"
    if "reward" in metrics:
        result = f"reward {metrics['reward']:.3f}  entropy {metrics['entropy']:.3f}"
    else:
        result = f"loss {_losses(metrics, 'loss')}"
    mfu = f"  MFU {metrics['mfu']:.1%}" if "mfu" in metrics else ""
    return f"{result}  lr {metrics['lr']:.1e}  {metrics['tokens_per_s']:,.0f} tokens/s{mfu}"


def _losses(metrics: dict[str, float], key: str) -> str:
    losses = {name: metrics[f"{key}/{name}"] for name in MODALITIES if f"{key}/{name}" in metrics}
    if losses.keys() == {"text"}:
        return f"{losses['text']:.4f}"
    return ", ".join(f"{name} {loss:.3f}" for name, loss in losses.items())
