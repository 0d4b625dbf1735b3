"""A request on its way through the engine. Its kinds are in `text.py`, `picture.py` and `speech.py`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from megatron_ernie.inference.lane import Lane, Span
from megatron_ernie.inference.prompt import Prompt
from megatron_ernie.inference.request import FinishReason, Generation, Request
from megatron_ernie.inference.sampling import Draw


class Stream(ABC):
    def __init__(self, request: Request, prompt: Prompt, lanes: Sequence[Lane]) -> None:
        """The first lane is the request's own document. Guidance adds one without the prompt."""
        self.request, self.prompt, self.lanes, self.lane = request, prompt, lanes, lanes[0]
        self.page_count = sum(lane.page_count for lane in lanes)
        self.number = -1
        self.finish_reason: FinishReason | None = None

    @property
    def unread(self) -> int:
        """The rows that the model has to read before it can sample."""
        return self.lane.unread

    def spans(self, count: int) -> list[Span]:
        """The next `count` unread rows, or more where a picture may not be divided."""
        return [self.lane.span(self.lane.reach(count))]

    def draw(self, position: int) -> Draw:
        return Draw(self.request.temperature, self.request.top_p, self.request.seed, position)

    @abstractmethod
    def result(self) -> Generation:
        """Once it has a `finish_reason`."""
