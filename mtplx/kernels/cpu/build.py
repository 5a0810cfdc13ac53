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

from mtplx.cache_store import CacheStore, cache_key
from mtplx.paths import cache_folder

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
MODULE = "mtplx_cpu"
CACHE_BYTES = 256 * 2**20  # for the builds of all versions and CPUs together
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
    """Import the kernels, compiling them first if the cache has no undamaged copy."""
    store = CacheStore(cache_folder() / "kernels", CACHE_BYTES)
    library = store.path(f"{MODULE}-{_build_key(flags)}.so")
    try:
        if not _is_sound(library):
            with store.lock(library.name):
                if not _is_sound(library):  # another process may have built it meanwhile
                    _compile_into_cache(flags, store, library)
        store.touch(library.name)
        store.touch(_checksum_file(library).name)
        spec = importlib.util.spec_from_file_location(MODULE, library)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except OSError as error:
        raise BuildError(f"{error}. Set MTPLX_CACHE to a folder that you can write to") from error
    except ImportError as error:
        raise BuildError(f"{error}. Delete {library.parent} and try again") from error
    return module


def _compile_into_cache(flags: Sequence[str], store: CacheStore, library: Path) -> None:
    with store.writing(library.name) as compiled:
        _compile(flags, compiled)
        store.make_room(compiled.stat().st_size)
        with store.writing(_checksum_file(library).name) as checksum:
            checksum.write_bytes(_checksum(compiled))


def _is_sound(library: Path) -> bool:
    """Whether the library matches its checksum. Loading a truncated one kills the process."""
    try:
        return _checksum_file(library).read_bytes() == _checksum(library)
    except FileNotFoundError:
        return False


def _checksum_file(library: Path) -> Path:
    return library.with_suffix(".sha256")


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _build_key(flags: Sequence[str]) -> str:
    """A key that changes with the CPU, the flags, the sources and the libraries that they use."""
    cpu_info = Path("/proc/cpuinfo")
    first_core = cpu_info.read_text().split("\n\n")[0] if cpu_info.exists() else ""
    wanted = ("model name", "flags", "Features", "CPU part")
    parts = [line for line in first_core.splitlines() if line.startswith(wanted)]
    parts += [platform.machine(), version("mlx"), version("nanobind"), *FLAGS, *flags]
    parts += [str(sys.implementation.cache_tag)]
    parts += [path.read_text() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])]
    return cache_key("\0".join(parts))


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
