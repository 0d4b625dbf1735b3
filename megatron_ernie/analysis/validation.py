"""A run's validation data, class by class, so that a small class is seen as well as a large one."""

from megatron_ernie.analysis.evaluation import valid_batches
from megatron_ernie.data.corpus import Corpus, Progress
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.data.streaming.classes import open_classes
from megatron_ernie.data.streaming.plan import Rules
from megatron_ernie.data.streaming.stream import Shape, ValidStream
from megatron_ernie.errors import UserError
from megatron_ernie.inference.model import Model
from megatron_ernie.sequence.batch import Batch


class Validation:
    """`batches` holds about `positions` in all, in equal shares of at least a sequence. None takes everything."""

    def __init__(
        self,
        model: Model,
        settings: DataSettings,
        seq_len: int,
        positions: int | None,
        progress: Progress = lambda *_: None,
    ) -> None:
        if settings.valid:  # Then the training data need not be indexed, or even be on this machine.
            settings = settings.model_copy(update={"train": (), "valid_fraction": 0})
        elif not settings.valid_fraction:
            raise UserError("the run has neither data.valid nor data.valid_fraction.")
        shape = Shape(seq_len, 0, model.tokenizer.start_id, model.tokenizer.end_id)
        with model.mesh.world.together():
            data = Corpus(settings).index(model.tokenizers, progress, frame_window=model.settings.frame_window)
            self.text = ValidStream(data.valid, shape)
            classes = open_classes(data.valid_selections, Rules(seq_len), data.cache)
            self.classes = [each for each in classes if each.positions]
            streams = [self.text] * bool(self.text.sequences) + [
                ValidStream([], shape, [each for each in self.classes if each.name == name], data.composer)
                for name in dict.fromkeys(each.name for each in self.classes)
            ]
            if not streams:
                raise UserError(f"no validation document fits in a sequence of {seq_len:,} positions.")
            sequences = positions and -(-positions // len(streams) // seq_len)
            self.batches: list[Batch] = []
            for number, stream in enumerate(streams):
                progress("Encoding validation data", number / len(streams))
                self.batches += valid_batches(model, stream, seq_len, sequences)
