"""`ernie tokenizer serve`."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import model_validator

from megatron_ernie.cli.options import ConfigFile, Overrides, read_run_config
from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path
from megatron_ernie.sequence.shapes import MEDIA_KINDS, MediaKind
from megatron_ernie.settings import Settings
from megatron_ernie.tokenizers.service.settings import ServeSettings
from megatron_ernie.tokenizers.settings import TokenizerSettings
from megatron_ernie.training.settings import Config, RunSettings


class ServeConfig(Settings):
    """A config of `ernie train`, or only these of its sections."""

    run: RunSettings | None = None
    tokenizers: TokenizerSettings = TokenizerSettings()
    serve: ServeSettings = ServeSettings()

    @model_validator(mode="before")
    @classmethod
    def _drop_trainers_sections(cls, values: dict[str, Any]) -> dict[str, Any]:
        others = Config.model_fields.keys() - cls.model_fields.keys()
        return {name: section for name, section in values.items() if name not in others and section is not None}

    def find_tokenizer(self) -> tuple[MediaKind, Path]:
        found: dict[MediaKind, Path] = {}
        wanted = (self.serve.modality,) if self.serve.modality else MEDIA_KINDS
        for kind in wanted:
            if path := getattr(self.tokenizers, kind).path:
                found[kind] = user_path(path)
            elif self.run and (folder := self.run.dir / "tokenizers" / kind).is_dir():
                found[kind] = folder
        if len(found) > 1:
            raise UserError("a replica serves one tokenizer. Choose it with serve.modality=vision or audio.")
        if not found:
            where = f" in {self.run.dir}" if self.run else ""
            raise UserError(
                f"there is no trained {' or '.join(wanted)} tokenizer{where}. Name one in "
                f"tokenizers.{wanted[0]}.path, or run `ernie tokenizer train {wanted[0]}` first."
            )
        return found.popitem()


def serve(config: ConfigFile, overrides: Overrides = None) -> None:
    """Serve the vision or the audio tokenizer to trainers. SIGTERM or Ctrl-C ends it.

    Start as many replicas as needed, and list their addresses under `services` in the trainer's config.
    """
    settings = read_run_config(ServeConfig, config, overrides)
    from megatron_ernie.tokenizers.service.server import Server

    server = Server(settings.serve)
    kind, folder = settings.find_tokenizer()
    from megatron_ernie.parallel.device import choose_device
    from megatron_ernie.tokenizers.bundle import MEDIA_TOKENIZERS

    device = choose_device(settings.serve.device or (settings.run.device if settings.run else "auto"), "serve.device")
    tokenizer = MEDIA_TOKENIZERS[kind].load(folder, device)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), server.serving(tokenizer, tokenizer.shape) as address:
        print(f"serving the {kind} tokenizer {tokenizer.fingerprint()} on {device} at {address}", flush=True)
        while True:
            time.sleep(1)
    # A batch that nobody waits for may still be running, and a thread inside torch aborts an ordinary exit.
    os._exit(0)
