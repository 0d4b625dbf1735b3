"""`ernie eval`: a model's loss on text, and its accuracy on tasks."""

import math
from collections.abc import Sequence

from megatron_ernie.data.corpus import Progress
from megatron_ernie.data.held_out import HeldOut
from megatron_ernie.data.stream import Shape, ValidStream
from megatron_ernie.data.tasks import Task
from megatron_ernie.errors import UserError
from megatron_ernie.inference.model import Model
from megatron_ernie.inference.request import Request

BATCH_POSITIONS = 8192
"""About how many positions are scored at once."""


def measure_loss(
    model: Model, data: HeldOut, seq_len: int | None, limit: int | None, progress: Progress
) -> dict[str, float]:
    """On the first `limit` sequences that a run of that `seq_len` would validate on."""
    seq_len, tokenizer = seq_len or model.max_length, model.tokenizer
    if seq_len > model.max_length:
        raise UserError(f"--seq-len {seq_len} is more than the {model.max_length} positions of this model. Lower it.")
    with model.mesh.world.together():
        shards, size = data.index(tokenizer), data.count_bytes(tokenizer)
    positions = sum(shard.positions for shard in shards)
    # A little text is not padded to the whole length of a long-context model.
    seq_len = min(seq_len, positions)
    stream = ValidStream(shards, Shape(seq_len, 0, tokenizer.start_id, tokenizer.end_id))
    samples, batch_size = range(stream.sequences)[:limit], max(1, BATCH_POSITIONS // seq_len)

    nats, tokens = 0.0, 0
    for first in samples[::batch_size]:
        progress("Scoring text", first / len(samples))
        batch = stream.batch(samples[first : first + batch_size])
        nats -= model.score(batch).log_probs.cpu()[batch.real].double().sum().item()
        tokens += int(batch.real.sum())
    if not math.isfinite(loss := nats / tokens):
        raise UserError(f"the loss is {loss}: the model's weights have diverged. Evaluate an earlier checkpoint.")
    if not size:
        raise UserError("the ids in --data decode to no text. Use the model whose tokenizer made them.")
    return {"loss": loss, "loss/text": loss, "bits_per_byte": loss / math.log(2) * positions / size, "tokens": tokens}


def task_requests(model: Model, tasks: Sequence[Task], max_tokens: int, stop: Sequence[str]) -> list[Request]:
    """To continue each prompt greedily. One that does not fit is refused."""
    return [Request(_prompt_ids(model, task), max_tokens=max_tokens, temperature=0, stop=stop) for task in tasks]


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
    ids = model.tokenizer.encode_prompt(task.prompt)
    if len(ids) >= model.max_length:
        raise UserError(
            f"{task.where}: the prompt takes {len(ids):,} tokens, which leaves no room for an answer in the model's "
            f"{model.max_length:,}. Shorten or remove it."
        )
    return ids
