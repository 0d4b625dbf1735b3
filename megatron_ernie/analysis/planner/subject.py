"""What the planner takes a config's model to be, with no data to say which modalities it has."""

from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.files import user_path
from megatron_ernie.sequence.shapes import AudioShape
from megatron_ernie.settings import Settings
from megatron_ernie.tokenizers.bundle import MEDIA_TOKENIZERS
from megatron_ernie.tokenizers.text import load_text_tokenizer
from megatron_ernie.training.launch.origin import adopt_architecture
from megatron_ernie.training.launch.provision import MODALITIES, check_audio_levels
from megatron_ernie.training.recipe import Recipe
from megatron_ernie.training.settings import Config


def complete(config: Config) -> tuple[Config, int]:
    """The config with its model's inputs and heads and a precision, and the size of the vocabulary.

    The model has the media whose tokenizers' settings the config changes, or whose classes a mixture names.
    A tokenizer or a model is opened only where the config gives a path in place of sizes.
    """
    source = open_model(config.model.init_from) if config.model.init_from else None
    config, tokenizers = adopt_architecture(config, source), config.tokenizers
    mixed = {side for stage in Recipe(config).stages for name in stage.mixture or () for side in name.split(">")}
    shapes = {
        "vision": tokenizers.vision.shape,
        "audio": AudioShape(levels=tokenizers.audio.levels, codebook_size=tokenizers.audio.codebook_size),
    }
    added: dict[str, Settings] = {}
    for kind, tokenizer in MEDIA_TOKENIZERS.items():
        settings = getattr(tokenizers, kind)
        if not getattr(config.model, kind) and (
            settings.model_dump(exclude_defaults=True) or mixed & set(MODALITIES[kind])
        ):
            added[kind] = tokenizer.load(user_path(settings.path)).shape if settings.path else shapes[kind]
    model, given = config.model.model_copy(update=added), tokenizers.text
    check_audio_levels(config, model.audio_levels)
    text = source or (load_text_tokenizer(given.path, given) if given.path else given)
    precision = "bf16" if config.train.precision == "auto" else config.train.precision
    train = config.train.model_copy(update={"precision": precision})
    return config.model_copy(update={"model": model, "train": train}), text.vocab_size
