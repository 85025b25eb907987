"""The engine's C by itself, as the program fuzz.c: under the sanitizers, and with each set of kernels."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.pixels.helpers import FUZZ, encoded, photo

pytestmark = pytest.mark.native
SOURCES = Path(__file__).parents[2] / "csrc"
FILE = encoded(photo(np.random.default_rng(0), 24, 24), comment=b"a comment", icc_profile=b"a profile")
PLANS, SCANS = 1500 * FUZZ, 50_000 * FUZZ
ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


def compiled(program, compiler, *flags):
    sources = [Path(__file__).with_name("fuzz.c"), SOURCES / "copy.c", *SOURCES.glob("pixels/*.c")]
    flags = [*flags, "-ffp-contract=off", "-pthread", f"-I{SOURCES}"]
    subprocess.run([compiler, *flags, *sources, "-o", program, "-lm", "-ldl"], check=True)
    return program


def run(*command, kernels=""):
    """The name of the kernels that ran, how many files were taken, and the digest."""
    environment = {
        "PATH": os.environ["PATH"],
        "SLABLOADER_KERNELS": kernels,
        "ASAN_OPTIONS": "detect_leaks=1",
    }
    command = [*command, "0", str(PLANS), str(SCANS)]
    return subprocess.check_output(command, input=FILE, env=environment).decode().split()


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    program = tmp_path_factory.mktemp("fuzz") / "sanitized"
    return compiled(
        program, "cc", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover"
    )


@pytest.fixture(scope="module")
def expected(sanitized):
    name, taken, digest = run(sanitized, kernels="portable")
    assert name == "portable" and SCANS * 0.05 < int(taken) < SCANS * 0.95
    return [taken, digest]


@pytest.mark.parametrize(
    ("kernels", "features"),
    [("avx2", {"avx2"}), ("avx512", {"avx512bw", "avx512vnni", "avx512vbmi"}), ("neon", {"asimd"})],
)
def test_this_processors_kernels_equal_the_portable_ones(sanitized, expected, kernels, features):
    if not features <= set(Path("/proc/cpuinfo").read_text().replace("_", "").split()):
        pytest.skip(f"this processor has no {kernels}")
    assert run(sanitized, kernels=kernels) == [kernels, *expected]


@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR)),
    reason="needs the packages qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
)
def test_emulated_neon_equals_the_portable_kernels(tmp_path, expected):
    program = compiled(tmp_path / "arm", ARM_COMPILER, "-O3", "-static")
    assert run(ARM_EMULATOR, program) == ["neon", *expected]
