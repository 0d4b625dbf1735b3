"""A Hugging Face text classifier as a filter for quality or safety."""

from collections.abc import Sequence

import numpy as np
import torch

from megatron_ernie.data.curation.heuristics import Flaw
from megatron_ernie.data.curation.settings import ClassifierSettings
from megatron_ernie.errors import UserError

_KEY = "prepare.classifier"


class Classifier:
    def __init__(self, settings: ClassifierSettings, device: torch.device) -> None:
        try:
            import transformers
        except ImportError as error:
            raise UserError(f"{_KEY} needs transformers: pip install 'megatron-ernie[transformers]'") from error
        transformers.logging.disable_progress_bar()
        name, self._settings, self._device = str(settings.model), settings, device
        try:
            # Said outright, because otherwise transformers offers to run a model's own code.
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
                name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split()).partition(". ")[0][:300]
            raise UserError(
                f"{_KEY}.model={name} cannot be loaded ({cause}). Name a text classifier that needs no code of its "
                "own, on the Hugging Face hub or in a folder."
            ) from error
        if missing := loading["missing_keys"]:
            raise UserError(
                f"{_KEY}.model={name} has no weights for {min(missing)}, so its scores would be random. "
                "Name a model that was trained to classify."
            )
        self._model = model.eval().to(device)
        self._column = _column_of(settings, model.config.id2label)
        # RoBERTa and its kin reserve two of their positions.
        positions = getattr(model.config, "max_position_embeddings", settings.window + 2)
        limit = self._tokenizer.model_max_length
        self._window = min(settings.window, limit if limit <= positions else positions - 2)
        can_pad = self._tokenizer.pad_token_id is not None and model.config.pad_token_id is not None
        self._batch = settings.batch if can_pad else 1

    def flaws(self, texts: Sequence[str]) -> list[Flaw | None]:
        side, threshold = self._settings.remove, self._settings.threshold
        reason = f"{self._settings.label or 'score'} {side} {threshold:g}"
        scores = self.scores(texts)
        removed = scores < threshold if side == "below" else scores > threshold
        return [(reason, f"{score:.3f}") if out else None for score, out in zip(scores, removed, strict=True)]

    def scores(self, texts: Sequence[str]) -> np.ndarray:
        """For each text, its worst window's score if the label is unwanted, and else its windows' mean by length."""
        if not texts:
            return np.zeros(0)
        encoded = self._tokenizer(
            list(texts),
            truncation=True,
            max_length=self._window,
            stride=self._window // 8,  # What one window's edge cuts, the next reads whole.
            return_overflowing_tokens=True,
        )
        owners, windows = np.array(encoded["overflow_to_sample_mapping"]), encoded["input_ids"]
        lengths = np.array([len(window) for window in windows])
        order, scores = lengths.argsort(kind="stable"), np.empty(len(windows))
        batches = (order[start : start + self._batch] for start in range(0, len(order), self._batch))
        scores[order] = torch.cat([self._score([windows[row] for row in batch]) for batch in batches]).cpu().numpy()
        if self._settings.remove == "above":
            return np.maximum.reduceat(scores, owners.searchsorted(np.arange(len(texts))))
        return np.bincount(owners, scores * lengths) / np.bincount(owners, lengths)

    @torch.inference_mode()
    def _score(self, windows: list[list[int]]) -> torch.Tensor:
        inputs = self._tokenizer.pad({"input_ids": windows}, padding=len(windows) > 1, return_tensors="pt")
        with torch.autocast("cuda", torch.bfloat16, enabled=self._device.type == "cuda"):
            logits = self._model(**inputs.to(self._device)).logits.float()
        if self._model.config.problem_type == "multi_label_classification":
            logits = logits.sigmoid()
        elif logits.shape[1] > 1 and self._model.config.problem_type != "regression":
            logits = logits.softmax(1)
        return logits[:, self._column]


def _column_of(settings: ClassifierSettings, labels: dict[int, str]) -> int:
    columns = {label: column for column, label in labels.items()}
    if settings.label is None and len(columns) == 1:
        return 0
    if settings.label not in columns:
        raise UserError(f"{_KEY}.label must be one of the labels of {settings.model}: {', '.join(columns)}.")
    return columns[settings.label]
