"""The peak memory of conversions, for a process of their own."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

from megatron_ernie.checkpoint.export import export_ernie, export_huggingface
from megatron_ernie.checkpoint.stored import open_model


def save_large_llama(folder, layers=20, width=1024):
    """As one file of many small tensors. Returns its size."""
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 8, "vocab_size": width}
    matrices = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    names = ["lm_head", "model.embed_tokens", "model.norm"] + [
        f"model.layers.{layer}.{name}"
        for layer in range(layers)
        for name in (*matrices, "input_layernorm", "post_attention_layernorm")
    ]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": layers, **sizes}))
    shapes = {f"{name}.weight": [width] if name.endswith("norm") else [width, width] for name in names}
    file = folder / "model.safetensors"
    save_file({name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}, file)
    return file.stat().st_size


def peak_growth(world, folder):
    """The most bytes by which an import, and then an export of it, raise this process's resident memory."""
    growth = []
    for write, source, out in ((export_ernie, "source", "import"), (export_huggingface, "import", "export")):
        Path("/proc/self/clear_refs").write_text("5")
        before = _peak()
        write(open_model(folder / source), folder / out)
        growth.append(_peak() - before)
    return growth


def _peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
