"""Choosing the device and the precision, and refusing what this machine cannot run."""

import importlib.util
import os
import shutil
import subprocess
import warnings
from pathlib import Path

import torch

from ernie_kernels import backend, rms_norm
from megatron_ernie.errors import UserError

# Dense bf16 TFLOP/s from the makers' data sheets, by a part of the card's name. The first match counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "H800": 989, "H20": 148,
    "A100": 312, "A800": 312, "B200": 2250, "L40S": 362, "L40": 181, "L4": 121, "A10G": 70, "A10": 125,
    "RTX 4090": 165, "RTX 3090": 71,
}  # fmt: skip


def choose_device(setting: str, option: str = "run.device") -> torch.device:
    """The device for "auto", "cpu" or "cuda", which the user gives as `option`.

    A GPU that is present but unusable is an error: a silent fall back to the CPU would waste the allocation.
    """
    try:
        return torch.device("cpu") if setting == "cpu" else _find_gpu(required=setting == "cuda")
    except UserError as error:
        raise UserError(f"{error} To use the CPU instead, give {option}=cpu.") from error


def _find_gpu(required: bool) -> torch.device:
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if available:
        return _open_gpu()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not _has_nvidia_gpu():
        if required:
            raise UserError("no NVIDIA GPU is visible.")
        return torch.device("cpu")
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
    else:
        detail = f" ({str(complaints[0].message).splitlines()[0]})" if complaints else ""
        cause = f"torch cannot use it{detail}. Check that the driver supports CUDA {torch.version.cuda}"
    raise UserError(f"this machine has an NVIDIA GPU, but {cause}.")


def _has_nvidia_gpu() -> bool:
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    return bool(shutil.which("nvidia-smi")) and "GPU " in subprocess.getoutput("nvidia-smi -L 2>/dev/null")


def _open_gpu() -> torch.device:
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"there are more ranks than GPUs on this node. Use --nproc-per-node={count}.")
    device = torch.device("cuda", index)
    if importlib.util.find_spec("triton") is None:
        raise UserError("the GPU kernels need Triton. Install it with: pip install triton.")
    try:
        torch.cuda.set_device(device)
        if backend.capability(device) < 80:
            name = torch.cuda.get_device_name(device)
            raise UserError(f"the GPU ({name}) is too old: the kernels need compute capability 8.0.")
        ones = torch.ones(1, 128, device=device)
        rms_norm(ones, ones[0], 1e-5).cpu()
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"GPU {index} failed to run a small kernel: {reason}.") from error
    return device


def choose_precision(setting: str, device: torch.device) -> str:
    if setting == "fp8" and backend.capability(device) < 89:
        raise UserError(
            f"the precision fp8 needs compute capability 8.9, which the {torch.cuda.get_device_name(device)} lacks. "
            "Use bf16."
        )
    if setting != "auto":
        return setting
    # Without AVX-512's bf16 products, PyTorch's bf16 matrix product is a hundred times slower than its fp32 one.
    return "bf16" if device.type == "cuda" or backend.instruction_set() == "avx512" else "fp32"


def describe_kernels(device: torch.device) -> str:
    if device.type == "cuda":
        return f"Triton kernels on {torch.cuda.get_device_name(device)}"
    if backend.uses_triton(device):
        return "Triton kernels in the interpreter"
    return f"C++ kernels ({backend.instruction_set()}) on {torch.get_num_threads()} CPU threads"


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((tflops * 1e12 for part, tflops in PEAK_TFLOPS.items() if part in name), None)
