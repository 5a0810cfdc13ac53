"""Compile the C++ kernels on first use, into a cache keyed by source, MLX version and CPU."""

import hashlib
import importlib.util
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import mlx.core as mx

from mtplx.files import locked, replacing
from mtplx.paths import cache_folder

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
MODULE = "mtplx_cpu"
# Contraction is off so that the compiler rounds every row of every tile in the same way.
FLAGS = ("-std=c++20", "-O3", "-DNDEBUG", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi")


class BuildError(Exception):
    """The kernels cannot be built here; the message gives the remedy."""


def find_compiler() -> list[str] | None:
    """The C++ compiler's command line, from CXX or the PATH."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    return next((command for command in candidates if shutil.which(command[0])), None)


def load(flags: Sequence[str] = ("-march=native",)) -> ModuleType:
    """Import the kernels, building them if the cache has no sound copy."""
    library = cache_folder() / "kernels" / f"{MODULE}-{_fingerprint(flags)}.so"
    try:
        if not _is_sound(library):
            library.parent.mkdir(parents=True, exist_ok=True)
            with locked(library):
                if not _is_sound(library):  # another process may have built it meanwhile
                    with replacing(library) as built:
                        _compile(flags, built)
                        library.with_suffix(".sha256").write_bytes(_hash(built))
        spec = importlib.util.spec_from_file_location(MODULE, library)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except OSError as error:
        raise BuildError(f"{error}. Set MTPLX_CACHE to a folder that you can write to") from error
    except ImportError as error:
        raise BuildError(f"{error}. Delete {library.parent} and try again") from error
    return module


def _is_sound(library: Path) -> bool:
    """Loading a truncated library kills the process, so it is checked first."""
    checksum = library.with_suffix(".sha256")
    return library.exists() and checksum.exists() and checksum.read_bytes() == _hash(library)


def _hash(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _fingerprint(flags: Sequence[str]) -> str:
    cpu_info = Path("/proc/cpuinfo")
    first_core = cpu_info.read_text().split("\n\n")[0] if cpu_info.exists() else ""
    wanted = ("model name", "flags", "Features", "CPU part")
    parts = [line for line in first_core.splitlines() if line.startswith(wanted)]
    parts += [platform.machine(), version("mlx"), version("nanobind"), *FLAGS, *flags]
    parts += [str(sys.implementation.cache_tag)]
    parts += [path.read_text() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _compile(flags: Sequence[str], library: Path) -> None:
    import nanobind

    compiler = find_compiler()
    if compiler is None:
        raise BuildError("no C++ compiler was found. Install one (apt install g++) or set CXX")
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise BuildError("Python's headers are missing. Install them (apt install python3-dev)")
    mlx_root, nanobind_root = Path(mx.__file__).parent, Path(nanobind.include_dir()).parent
    includes = [python_headers, mlx_root / "include", nanobind_root / "include"]
    includes.append(nanobind_root / "ext" / "robin_map" / "include")
    command = [*compiler, *FLAGS, *flags, "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"]
    # The domain lets nanobind pass mx.array between MLX's module and ours.
    command += ["-fno-strict-aliasing", "-DNB_DOMAIN=mlx", *(f"-I{path}" for path in includes)]
    command += [str(SOURCES / "module.cpp"), str(nanobind_root / "src" / "nb_combined.cpp")]
    # No rpath: MLX has loaded its library already, whichever environment it is in.
    command += [f"-L{mlx_root / 'lib'}", "-lmlx", "-o", str(library)]
    log.info("Compiling the CPU kernels (once, under a minute)")
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), "")
        raise BuildError(f"{compiler[0]} failed ({cause}). Set CXX to GCC 11, Clang 14 or newer")
