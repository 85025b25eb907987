"""Builds each Cython bridge in csrc/bridges, whose folders mirror the packages.

SLABLOADER_SANITIZE=1 adds AddressSanitizer and UBSan. SLABLOADER_BUILD_ONLY=TEXT builds only the
modules whose name contains TEXT. Outside Linux nothing is compiled: see docs/compatibility.md.
"""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup

# Fused multiply-add would round differently from NumPy, which Convert equals bit for bit.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"]
BRIDGES = Path("csrc/bridges")
# Unoptimised, they build in half the time.
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=undefined", "-O0", "-g1"]


def extensions() -> list[Extension]:
    import numpy
    from Cython.Build import cythonize

    flags = FLAGS + (SANITIZERS if os.environ.get("SLABLOADER_SANITIZE") == "1" else [])
    modules = {
        ".".join(path.relative_to(BRIDGES).with_suffix("").parts): path for path in BRIDGES.rglob("*.pyx")
    }
    bridges = [
        Extension(
            name,
            [str(path)],
            include_dirs=["csrc", numpy.get_include()],
            define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
            depends=sorted(str(header) for header in Path("csrc").rglob("*.h")),
            extra_compile_args=flags,
            extra_link_args=flags,
        )
        for name, path in sorted(modules.items())
        if os.environ.get("SLABLOADER_BUILD_ONLY", "") in name
    ]
    if not bridges:
        return []
    # A plain library for ctypes, since it serves every Python of a job, also those without sanitizers.
    stack_dump = Extension(
        "slabwatch._stack_dump",
        ["csrc/stack_dump.c"],
        libraries=["dl"],
        extra_compile_args=FLAGS,
        extra_link_args=FLAGS,
    )
    return cythonize(
        [*bridges, stack_dump],
        build_dir=f"build/cython-{numpy.__version__}",  # the C fits only the NumPy that it was made for
        include_path=[str(BRIDGES)],
        compiler_directives={"language_level": 3, "auto_pickle": False, "binding": False},
    )


setup(ext_modules=extensions() if sys.platform == "linux" else [])
