"""Hugging Face tokenizers, run by `tokenizers` from their JSON files alone. No code of theirs is executed."""

import errno
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from megatron_ernie.errors import UserError
from megatron_ernie.files import read_json, user_path, write_json
from megatron_ernie.tokenizers import bpe

DEFINITION = "tokenizer.json"
RECORD = "ernie-tokenizer.json"
"""Beside one that we saved."""
# In order of authority on the start and end tokens.
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_GENERATION = "generation_config.json"
_TEMPLATE = "chat_template.jinja"
FILES = (DEFINITION, *_CONFIGS, _GENERATION, _TEMPLATE)
ALWAYS_STARTS = "start_every_prompt"
"""Our own key in tokenizer_config.json: the model saw the start token before each document."""
_KEPT = (
    ALWAYS_STARTS,
    *(f"{role}_token" for role in ("pad", "unk", "cls", "sep", "mask", "add_bos", "add_eos")),
    *("chat_template", "padding_side", "split_special_tokens", "clean_up_tokenization_spaces"),
)
"""The keys of tokenizer_config.json that travel with a tokenizer. None of them names code or a file."""


class HuggingFaceTokenizer:
    """A `TextTokenizer` from the text of a tokenizer.json. It has no dropout, so seeds change nothing.

    `config` (the chat template and the like) and `generation` (transformers' defaults for sampling) are saved with it.
    Of them, we use only the template and the ids that end generation.
    """

    dropout = 0.0

    def __init__(
        self,
        definition: str,
        start_id: int,
        end_id: int,
        config: Mapping[str, Any] | None = None,
        generation: Mapping[str, Any] | None = None,
    ) -> None:
        self.start_id, self.end_id = start_id, end_id
        self.config, self.generation = dict(config or {}), dict(generation or {})
        self.end_ids = tuple(dict.fromkeys([end_id, *self.generation.get("eos_token_id", ())]))
        self.fingerprint = hashlib.sha256(f"{start_id} {end_id} {definition}".encode()).hexdigest()
        self._definition = definition
        self.literal = _without_randomness_or_limits(definition)
        """As documents are read: it makes no special token."""
        _keep_special_spellings_as_text(self.literal, {start_id, end_id})
        # Ids may have gaps, so counting the tokens is not enough.
        self.vocab_size = max(self.literal.get_vocab().values()) + 1

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self._definition, self.start_id, self.end_id, self.config, self.generation)

    @classmethod
    def load(cls, name_or_path: str, start_token: str | None = None, end_token: str | None = None) -> Self:
        """Read a hub repository, a folder or a tokenizer.json. Tokens not given are looked up in the configs there."""
        file = _locate(name_or_path)
        try:
            definition = file.read_text(encoding="utf-8")
            tokenizer = Tokenizer.from_buffer(definition.encode())
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot read {file} as a tokenizer ({error}). Name a {DEFINITION} or its folder."
            ) from error
        configs = [_optional(file.with_name(name)) for name in _CONFIGS]
        start = _configured("bos_token", configs) if start_token is None else start_token
        end = _configured("eos_token", configs) if end_token is None else end_token
        return cls(
            definition,
            _token_id(tokenizer, start, "start", name_or_path),
            _token_id(tokenizer, end, "end", name_or_path),
            _kept_config(file.parent),
            _generation(file.parent),
        )

    def save(self, folder: str | Path) -> None:
        self.save_for_transformers(folder)
        files = [Path(folder, name) for name in (DEFINITION, _CONFIGS[0], _GENERATION)]
        bpe.TEXT_TOKENIZER.write(Path(folder, RECORD), {}, covers=files)

    def save_for_transformers(self, folder: str | Path) -> None:
        """Without checksums, since users edit these files."""
        spell = self.literal.id_to_token
        # This class takes tokenizer.json as it is. A model's own class would rebuild it by that model's rules.
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **self.config}
        config |= {"bos_token": spell(self.start_id), "eos_token": spell(self.end_id)}
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_json(Path(folder, _CONFIGS[0]), config)
        write_json(
            Path(folder, _GENERATION), self.generation | {"bos_token_id": self.start_id, "eos_token_id": self.end_ids}
        )
        Path(folder, DEFINITION).write_bytes(self._definition.encode())

    def encode(self, texts: Sequence[str], seeds: Sequence[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
        encodings = self.literal.encode_batch_fast([_mended(text) for text in texts], add_special_tokens=False)
        lengths = np.array([len(encoding) for encoding in encodings], np.int64)
        return np.fromiter(itertools.chain.from_iterable(encoding.ids for encoding in encodings), np.int32), lengths

    def encode_prompt(self, text: str) -> list[int]:
        ids = self.unaltered.encode(_mended(text)).ids
        lacks_start = self.config.get(ALWAYS_STARTS) and ids[:1] != [self.start_id]
        return [self.start_id, *ids] if lacks_start or not ids else ids

    @property
    def adds_start_itself(self) -> bool:
        """Whether `encode_prompt` begins with a start token that transformers would not put there."""
        return self.encode_prompt("a") != self.unaltered.encode("a").ids

    @cached_property
    def unaltered(self) -> Tokenizer:
        """As transformers runs it: it reads special tokens in the text, and adds those of its template."""
        return _without_randomness_or_limits(self._definition)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self.literal.decode(bpe.checked_ids(ids, self.vocab_size), skip_special_tokens=True)


def _without_randomness_or_limits(definition: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    return tokenizer


def _mended(text: str) -> str:
    """`tokenizers` refuses lone surrogates, which JSON can spell."""
    return bpe.utf16(text).decode("utf-16-be", "replace")


def _keep_special_spellings_as_text(tokenizer: Tokenizer, boundaries: set[int]) -> None:
    """Stop a document that quotes a special token, such as `</s>`, from yielding that token."""
    added = tokenizer.get_added_tokens_decoder()
    special = {token: entry.content for token, entry in added.items() if entry.special or token in boundaries}
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.encode_special_tokens = True
    # A Unigram model also lists them among its ordinary pieces. A cut after the first character hides them from it.
    reachable = [
        text for token, text in special.items() if token in tokenizer.encode(text, add_special_tokens=False).ids
    ]
    if reachable:
        pattern = "|".join(f"{_literal(text[0])}(?={_literal(text[1:])})" for text in reachable)
        cut = pre_tokenizers.Split(Regex(pattern), "merged_with_previous")
        before = tokenizer.pre_tokenizer
        tokenizer.pre_tokenizer = cut if before is None else pre_tokenizers.Sequence([before, cut])


def _literal(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def _locate(name_or_path: str) -> Path:
    """The tokenizer.json on this machine, with its configs beside it."""
    path = user_path(name_or_path)
    if (record := (path.parent if path.is_file() else path) / RECORD).is_file():
        bpe.TEXT_TOKENIZER.read(record).verify()
    if path.is_file():
        return path
    file = (path if path.is_dir() else download("tokenizer", name_or_path, FILES)) / DEFINITION
    if not file.is_file():
        raise UserError(f"{name_or_path} holds neither {bpe.FILE_NAME} nor {DEFINITION}. Name a tokenizer that does.")
    return file


def download(kind: str, name: str, files: Sequence[str]) -> Path:
    """The folder in the hub's cache that now holds those of `files` that the repository `name` has."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(files)))
    except errors.HFValidationError as error:
        raise UserError(f"The {kind} {name} does not exist. Check the path.") from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"The hub's cache has no room for {name}. Set HF_HOME to a larger disk.") from error
        raise UserError(
            f"The {kind} {name} is not a file or folder, and could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Check the name, the network and, for a gated model, HF_TOKEN."
        ) from error


def _optional(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


def _generation(folder: Path) -> dict[str, Any]:
    """The generation config, with a list of the ids at which transformers' `generate` stops."""
    generation = _optional(folder / _GENERATION)
    ends = (_optional(folder / _CONFIGS[-1]) | generation).get("eos_token_id")
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    if not all(isinstance(token, int) for token in ends):
        raise UserError(f"eos_token_id={ends} in the configs of {folder} must be an id or a list of ids. Mend it.")
    return generation | {"eos_token_id": ends}


def _kept_config(folder: Path) -> dict[str, Any]:
    config = _optional(folder / _CONFIGS[1]) | _optional(folder / _CONFIGS[0])
    if (folder / _TEMPLATE).is_file():
        config["chat_template"] = (folder / _TEMPLATE).read_text(encoding="utf-8", errors="replace")
    # A token from special_tokens_map.json is an object that tokenizer_config.json may not hold.
    return {
        key: value.get("content", value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key in _KEPT
    }


def _configured(key: str, configs: list[dict[str, Any]]) -> str | int | None:
    """The first spelling or id that `configs` give for the token `key`."""
    for config, field in itertools.product(configs, (key, f"{key}_id")):
        match config.get(field):
            case (str() | int() as token) | {"content": str() as token} | [int() as token, *_]:
                return token
    return None


def _token_id(tokenizer: Tokenizer, token: str | int | None, role: str, name: str) -> int:
    if isinstance(token, str) and (found := tokenizer.token_to_id(token)) is not None:
        return found
    if isinstance(token, int) and token in tokenizer.get_vocab().values():
        return token
    problem = f"names no {role} token" if token is None else f"does not have the {role} token {token!r}"
    special = [entry.content for entry in tokenizer.get_added_tokens_decoder().values() if entry.special]
    examples = f", such as {', '.join(special[:5])}" if special else ""
    raise UserError(
        f"The tokenizer {name} {problem}. Set tokenizers.text.{role}_token to one of its tokens{examples}. "
        f"For a whole model, set {'bos' if role == 'start' else 'eos'}_token in its {_CONFIGS[0]}."
    )
