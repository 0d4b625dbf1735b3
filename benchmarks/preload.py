"""What the fork server imports once, so that hundreds of ranks share its memory and start at once."""

import gc
import importlib

_IMPORTED_LATE = "checkpoint.metadata", "training.fitting.audio.train", "training.fitting.vision.train"

for _module in (
    "torch._dynamo",
    "torch.fx.experimental.symbolic_shapes",
    *(f"megatron_ernie.{name}" for name in ("training.run", *_IMPORTED_LATE)),
):
    importlib.import_module(_module)
gc.freeze()
