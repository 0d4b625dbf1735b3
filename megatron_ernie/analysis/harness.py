"""Our models in lm-evaluation-harness, as `ernie`. Importing this module registers that name.

It encodes, splits and truncates as the harness's transformers backend does, so that the scores can be compared.
"""

import logging
import random
from collections.abc import Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from megatron_ernie.analysis.continuations import Pair, score_continuations
from megatron_ernie.errors import UserError
from megatron_ernie.inference.model import load
from megatron_ernie.inference.request import Request

log = logging.getLogger(__name__)

_GENERATION_SETTINGS = ("until", "max_gen_toks", "do_sample", "temperature", "top_p")


@register_model("ernie")
class HarnessModel(TemplateLM):
    """`pretrained` and the `options` go to `load`. Requests are packed, so the harness's batch sizes have no use."""

    def __init__(self, pretrained: str, batch_size: object = None, max_batch_size: object = None, **options: Any):
        super().__init__()
        self.model = load(pretrained, **options)
        self.max_length, self._silent = self.model.max_length, not self.model.mesh.world.leads

    @property
    def eot_token_id(self) -> int:
        return self.model.tokenizer.end_id

    @property
    def prefix_token_id(self) -> int:
        return self.model.tokenizer.start_id

    @property
    def tokenizer_name(self) -> str:
        """The harness asks for this only when it is about to apply a chat template."""
        raise UserError("chat templates are not supported here. Leave out --apply_chat_template.")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is False:
            return self.model.tokenizer.encode([string])[0].tolist()
        return self.model.tokenizer.encode_prompt(string)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [
            list(get_rolling_token_windows(self.tok_encode(*request.args), self.prefix_token_id, self.max_length, 1))
            for request in requests
        ]
        scores = iter(self._score([make_disjoint_window(pair) for pairs in windows for pair in pairs], disable_tqdm))
        return [sum(next(scores)[0] for _ in pairs) for pairs in windows]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        options = [self._generation_options(request.args[1]) for request in requests]
        prompts = _truncate(prompts, [self.max_length - each["max_tokens"] for each in options])
        results = self.model.generate_each(Request(ids, **each) for ids, each in zip(prompts, options, strict=True))
        return [
            result.text for result in tqdm(results, "Generating", len(requests), disable=disable_tqdm or self._silent)
        ]

    def _generation_options(self, given: dict[str, Any]) -> dict[str, Any]:
        settings = normalize_gen_kwargs(given)
        if unknown := [name for name in settings if name not in _GENERATION_SETTINGS]:
            raise UserError(
                f"the generation setting {unknown[0]} is not supported. Use {', '.join(_GENERATION_SETTINGS)}."
            )
        if settings["max_gen_toks"] >= self.max_length:
            raise UserError(
                f"max_gen_toks={settings['max_gen_toks']} leaves no room for a prompt in the model's {self.max_length} "
                "positions. Lower it with --gen_kwargs max_gen_toks=N."
            )
        return {
            "max_tokens": settings["max_gen_toks"],
            "temperature": float(settings.get("temperature", 1)) if settings["do_sample"] else 0.0,
            "top_p": settings.get("top_p", 1.0),
            "stop": [text for text in settings["until"] if text],
            # The harness seeds `random`, and expects a request that it repeats to give another sample.
            "seed": random.getrandbits(63),
        }

    def _encode_pair(self, context: str, continuation: str) -> Pair:
        context_ids, continuation_ids = super()._encode_pair(context, continuation)
        # The harness encodes both as one text, in which the context's last token may swallow a short continuation.
        spaces = context[len(context.rstrip()) :]
        continuation_ids = continuation_ids or self.tok_encode(spaces + continuation, add_special_tokens=False)
        return context_ids or [self.prefix_token_id], continuation_ids

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        return self._score([(context, continuation) for _, context, continuation in requests], disable_tqdm)

    def _score(self, pairs: Sequence[Pair], silent: bool) -> list[tuple[float, bool]]:
        sizes = [len(continuation) for _, continuation in pairs]
        if misfits := [size for size in sizes if not 0 < size <= self.max_length]:
            raise UserError(
                f"the task has a continuation of {misfits[0]} tokens, and this model scores from 1 to "
                f"{self.max_length}. Mend the task, or leave it out."
            )
        texts = _truncate([context + rest for context, rest in pairs], [self.max_length + 1] * len(pairs))
        kept = [(ids[:-size], ids[-size:]) for ids, size in zip(texts, sizes, strict=True)]
        scores = score_continuations(self.model, kept)
        return list(tqdm(scores, "Scoring", len(kept), disable=silent or self._silent))


def _truncate(texts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
    """The end of each text, up to its limit."""
    if cut := sum(len(ids) > limit for ids, limit in zip(texts, limits, strict=True)):
        log.warning("%d of %d contexts are too long for the model, and lose their beginning.", cut, len(texts))
    return [ids[-limit:] for ids, limit in zip(texts, limits, strict=True)]
