"""Train ultra-sparse mixtures of experts in the manner of ERNIE 5.0."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_ernie.inference.model import Generation, Request, load

__all__ = ["Generation", "Request", "load"]


def __getattr__(name: str) -> Any:
    """Imports torch on first use, so that the command line can report a mistake without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from megatron_ernie.inference import model

    return getattr(model, name)
