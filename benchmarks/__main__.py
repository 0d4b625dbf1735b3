"""python -m benchmarks [NAME ...] [--json FILE]"""

import argparse
import contextlib
import importlib
import io
import json
import platform
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.measure import OURS, Options, Result
from ernie_kernels import backend
from megatron_ernie.parallel.world import join_world

NAMES = (
    "attention",
    "experts",
    "fused",
    "compiled",
    "train",
    "layouts",
    "long_step",
    "generate",
    "vision",
    "generate_media",
    "dispatch",
    "context",
    "pipeline",
    "audio",
    "checkpoint",
    "memory",
    "data",
    "rl",
    "endurance",
)


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU ({backend.instruction_set()}), {threads} threads, torch {torch.__version__}"


def show(result: Result) -> None:
    print(f"  {result.case}")
    for name in {**result.seconds, **result.notes}:
        line = f"    {name:<34}"
        if (seconds := result.seconds.get(name)) is not None:
            line += f"{seconds * 1e3:>10.3f} ms"
            if result.work is not None:
                line += f"{result.work / seconds:>12,.2f} {result.unit}"
            if name.startswith(OURS) and (speedup := result.speedup(name)):
                line += f"   {speedup:.2f}x the fastest peer"
        print(f"{line}   {result.notes.get(name, '')}".rstrip(), flush=True)


def report(names: Sequence[str], options: Options, file: Path | None) -> None:
    machine, rows = describe_machine(options.device), []
    print(machine)
    for name in names:
        print(name)
        for result in importlib.import_module(f"benchmarks.{name}").run(options):
            show(result)
            rows.append({"benchmark": name, **asdict(result)})
            if file:
                file.write_text(json.dumps({"machine": machine, "results": rows}, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time our code beside its peers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)} (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    parser.add_argument("--quick", action="store_true", help="only the headline cases")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the kernels' cases with this in their title")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"there is no benchmark named {unknown[0]}; choose from {', '.join(NAMES)}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"the folder {arguments.json.parent} does not exist")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; use --device cpu")

    with join_world() as world, contextlib.redirect_stdout(sys.stdout if world.leads else io.StringIO()):
        if world.size > 1 and not set(arguments.names or NAMES) <= {"dispatch", "pipeline"}:
            parser.error("under torchrun, name dispatch or pipeline; the others take one process")
        options = Options(torch.device(arguments.device), arguments.quick, arguments.only)
        report(arguments.names or NAMES, options, arguments.json if world.leads else None)


if __name__ == "__main__":
    main()
