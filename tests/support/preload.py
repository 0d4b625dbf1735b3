"""What the fork server imports once, so that all ranks share its memory."""

import gc

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401
import torch.fx.experimental.symbolic_shapes  # noqa: F401

import megatron_ernie.training.run  # noqa: F401
import tests.support.training  # noqa: F401

gc.freeze()
