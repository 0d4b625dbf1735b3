"""Builds csrc/ with ninja. That takes a C++20 compiler, and neither torch nor CUDA."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).parent.resolve()

# The kernels are built once per instruction set and chosen at import, so that a wheel or an image runs on any CPU.
INSTRUCTION_SETS = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "bf16")),
        "-mprefer-vector-width=512",
    ]

COMPILER = os.environ.get("CXX") or "c++"
COMPILE = ["-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math", "-Wall"]
COMPILE += ["-DNDEBUG", "-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
if sys.platform == "darwin":
    LINK = ["-bundle", "-undefined", "dynamic_lookup"]
else:
    COMPILE += ["-fopenmp", "-Wno-psabi"]
    LINK = ["-shared", "-fopenmp", "-s"]

PROBE = "#include <Python.h>\n#include <span>\n#ifdef _OPENMP\n#include <omp.h>\n#endif\nstd::span<int> values;"


def extension(name: str, folder: str, flags: list[str]) -> Extension:
    """The module `name`, from every source file in csrc/`folder`."""
    sources = sorted(str(path.relative_to(ROOT)) for path in (ROOT / "csrc" / folder).glob("*.cpp"))
    return Extension(name, sources, extra_compile_args=[*flags, f"-DMODULE_NAME={name.rpartition('.')[2]}"])


def check_compiler() -> None:
    """So that what is missing is said once, and not by every source file."""
    command = f"{COMPILER} {shlex.join(COMPILE)} -fsyntax-only -x c++ -"
    probe = subprocess.run(command, shell=True, input=PROBE, capture_output=True, text=True)
    if probe.returncode:
        raise CompileError(
            f"{probe.stderr.strip()}\nmegatron-ernie needs a C++20 compiler with OpenMP, and Python's headers. "
            "On Debian or Ubuntu: apt install g++ python3-dev. To choose another compiler, set CXX."
        )


class NinjaBuild(build_ext):
    """Compiles all modules' sources side by side, and again only those that changed."""

    def build_extensions(self) -> None:
        check_compiler()
        # Not in `build_temp`, which pip makes anew for each install.
        folder = ROOT / "build" / f"objects-{sys.implementation.cache_tag}"
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w") as file:
            self.describe(ninja.Writer(file))
        subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-C", folder], check=True)

    def describe(self, writer: ninja.Writer) -> None:
        command = f"{COMPILER} {shlex.join(COMPILE)} $flags -MMD -MF $out.d -c $in -o $out"
        writer.rule("compile", command, depfile="$out.d", deps="gcc")
        writer.rule("link", f"{COMPILER} $in {shlex.join(LINK)} -o $out")
        for module in self.extensions:
            objects = [f"{module.name}/{Path(source).stem}.o" for source in module.sources]
            for source, target in zip(module.sources, objects, strict=True):
                writer.build(target, "compile", str(ROOT / source), variables={"flags": module.extra_compile_args})
            writer.build(str(Path(self.get_ext_fullpath(module.name)).resolve()), "link", objects)


setup(
    ext_modules=[
        extension("megatron_ernie._native", "data", []),
        *(extension(f"ernie_kernels._cpu_{name}", "kernels", flags) for name, flags in INSTRUCTION_SETS.items()),
    ],
    cmdclass={"build_ext": NinjaBuild},
)
