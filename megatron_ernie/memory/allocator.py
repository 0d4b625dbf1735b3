"""The settings of CUDA's allocator. No torch here: PyTorch reads them once, so they are made before it is imported."""

import os

VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""PyTorch reads only the first of these that is set."""


def use_expandable_segments() -> None:
    """Add them to the user's own settings, unless those decide on them or choose the allocator."""
    name = next((name for name in VARIABLES if name in os.environ), VARIABLES[-1])
    options = [option for option in os.environ.get(name, "").split(",") if option.strip()]
    if not any(option.partition(":")[0].strip() in ("expandable_segments", "backend") for option in options):
        os.environ[name] = ",".join([*options, "expandable_segments:True"])
