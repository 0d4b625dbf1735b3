"""`ernie eval`: a model's loss on each modality, its accuracy on tasks, and its word error rate."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from megatron_ernie.analysis.word_errors import count_errors, words_of
from megatron_ernie.data.corpus import Progress
from megatron_ernie.data.held_out import HeldOut
from megatron_ernie.data.reading.tasks import Task
from megatron_ernie.data.streaming.stream import ValidStream
from megatron_ernie.errors import UserError
from megatron_ernie.inference.model import Model
from megatron_ernie.inference.prompt import sound_fits
from megatron_ernie.inference.request import Request
from megatron_ernie.media.file import MediaFile
from megatron_ernie.media.probe import probe
from megatron_ernie.model.rows import Rows
from megatron_ernie.model.subnet import WHOLE, Subnet
from megatron_ernie.model.terms import loss_terms, term_weights
from megatron_ernie.sequence.batch import Batch

BATCH_POSITIONS = 8192
"""About how many positions are scored at once."""
SOUNDS_AT_ONCE = 512


def measure_loss(
    model: Model, data: HeldOut, seq_len: int | None, limit: int | None, progress: Progress
) -> dict[str, float]:
    """On the first `limit` sequences that a run of that `seq_len` would validate on."""
    seq_len = seq_len or model.max_length
    if seq_len > model.max_length:
        raise UserError(f"--seq-len {seq_len} is more than the {model.max_length} positions of this model. Lower it.")
    if unknown := sorted(set(data.modalities) - set(model.settings.modalities)):
        raise UserError(
            f"--data holds {', '.join(unknown)}, but this model knows only {', '.join(model.settings.modalities)}. "
            "Name only such data."
        )
    with model.mesh.world.together():
        stream = data.stream(model.tokenizers, seq_len, model.settings.frame_window)
        # The loss on text is also that on captions and chats, whose bytes are not counted.
        bytes_per_token = _bytes_per_token(model, data) if data.is_plain_text else None
    if stream is None:
        raise UserError("--data holds nothing to score. Name files of texts, media or tasks.")
    losses, tokens = mean_losses(model, data.counting(valid_batches(model, stream, seq_len, limit, progress)))
    results = {"loss": sum(losses.values())} | {f"loss/{name}": loss for name, loss in losses.items()}
    if bytes_per_token:
        results["bits_per_byte"] = losses["text"] / math.log(2) / bytes_per_token
    return results | {"tokens": tokens} | ({"damaged_records": data.damaged} if data.damaged else {})


def valid_batches(
    model: Model, stream: ValidStream, seq_len: int, limit: int | None = None, progress: Progress = lambda *_: None
) -> Iterator[Batch]:
    """The first `limit` sequences, on the host. They serve every sub-model of `model` too."""
    samples, size = range(stream.sequences)[:limit], max(1, BATCH_POSITIONS // seq_len)
    for first in samples[::size]:
        progress("Scoring", first / len(samples))
        batch = stream.batch(samples[first : first + size], model.stored.vision_level)
        # A little data is not padded to the whole length of a long-context model.
        yield batch.take(slice(max(1, int(batch.real.sum(1).max()))))


@torch.no_grad()
def mean_losses(model: Model, batches: Iterable[Batch], subnet: Subnet = WHOLE) -> tuple[dict[str, float], int]:
    """The loss of each modality that has targets, as a run reports it, and the positions read."""
    settings, tokens = model.settings.model_copy(update={"mtp_depth": 0}), 0
    terms = loss_terms(settings)
    weights = torch.zeros(len(terms), dtype=torch.float64)
    sums = torch.zeros_like(weights, device=model.device)
    for whole in batches:
        batch = replace(whole, targets=whole.targets[..., :1], weights=whole.weights[..., :1])
        rows = Rows(batch.to(model.device), settings, model.mesh, subnet)
        model.backbone.add_losses(model.backbone(rows), rows)
        for term, value in rows.losses.items():
            sums[terms.index(term)] += value
        weights += term_weights(batch, settings).cpu()
        tokens += int(batch.real.sum())
    totals = zip(terms, model.mesh.tp.all_reduce(sums)().tolist(), weights.tolist(), strict=True)
    means = {term: total / weight for term, total, weight in totals if weight}
    losses: dict[str, float] = {
        name: means.get(f"plain {name}", means[name]) for name in settings.modalities if name in means
    }
    if not math.isfinite(loss := sum(losses.values())):
        raise UserError(f"the loss is {loss}: the model's weights have diverged. Evaluate an earlier checkpoint.")
    return losses, tokens


def measure_wer(
    model: Model, transcripts: Sequence[tuple[MediaFile, str]], max_tokens: int, progress: Progress
) -> dict[str, float]:
    """Of greedy transcription, over all words together. `too_long` counts the sounds that the model cannot read."""
    fitting = [(file, words_of(text)) for file, text in transcripts if sound_fits(probe(file), model.max_length)]
    errors = 0
    for first in range(0, len(fitting), SOUNDS_AT_ONCE):
        progress("Transcribing", first / len(fitting))
        files, references = zip(*fitting[first : first + SOUNDS_AT_ONCE], strict=True)
        results = model.generate_all(Request(inputs=file, max_tokens=max_tokens, temperature=0) for file in files)
        errors += sum(map(count_errors, references, (words_of(result.text) for result in results)))
    words, too_long = sum(len(reference) for _, reference in fitting), len(transcripts) - len(fitting)
    return ({"wer": errors / words, "words": words} if words else {}) | ({"too_long": too_long} if too_long else {})


def task_requests(model: Model, tasks: Sequence[Task], max_tokens: int, stop: Sequence[str]) -> list[Request]:
    """To continue each prompt greedily. One that does not fit is refused."""
    return [
        Request(_prompt_ids(model, task), inputs=task.inputs, max_tokens=max_tokens, temperature=0, stop=stop)
        for task in tasks
    ]


def measure_accuracy(
    model: Model, tasks: Sequence[Task], requests: Sequence[Request], progress: Progress
) -> dict[str, float]:
    """`unfinished` counts the responses that a limit on their length cut short."""
    solved = unfinished = 0
    for done, (task, response) in enumerate(zip(tasks, model.generate_each(requests), strict=True), 1):
        solved += task.is_solved_by(response.text)
        unfinished += response.finish_reason in ("max_tokens", "max_length")
        progress("Solving tasks", done / len(tasks))
    return {"accuracy": solved / len(tasks), "tasks": len(tasks), "unfinished": unfinished}


def _prompt_ids(model: Model, task: Task) -> list[int]:
    ids = task.prompt_ids(model.tokenizer)
    if len(ids) >= model.max_length:
        raise UserError(
            f"{task.where}: the prompt takes {len(ids):,} tokens, which leaves no room for an answer in the model's "
            f"{model.max_length:,}. Shorten or remove it."
        )
    return ids


def _bytes_per_token(model: Model, data: HeldOut) -> float | None:
    positions, size = data.text_size(model.tokenizer)
    if positions and not size:
        raise UserError("the ids in --data decode to no text. Use the model whose tokenizer made them.")
    return size / positions if positions else None
