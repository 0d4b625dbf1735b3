"""What the fork server imports once, so that hundreds of ranks share its memory and start at once."""

import gc
import importlib

for _module in ("torch._dynamo", "torch.fx.experimental.symbolic_shapes", "megatron_ernie.training.run"):
    importlib.import_module(_module)
gc.freeze()
