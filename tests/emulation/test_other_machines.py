"""Kernel paths and systems that this machine does not use."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import cmake
import ninja
import pytest

from forecheck import _core
from support.operations import PATHS

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# The tests of the kernels that depend on the kernel path, less those that only repeat others at length.
MATMUL_TESTS = ["test_matmul.py", "test_block_formats.py", "test_matrix_transforms.py", "test_experts.py"]
OTHER_TESTS = ["test_attention.py", "test_delta_rule.py", "test_rowwise.py", "test_stages.py"]


def need(package, *files):
    if not all(shutil.which(file) or Path(file).exists() for file in files):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs Debian's {package}")


def run(*command, **variables):
    finished = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | variables)
    assert finished.returncode == 0, finished.stdout.partition("\nPASSED ")[0][-4000:] + finished.stderr[-4000:]
    return finished.stdout


def build(folder, target, **settings):
    settings |= {"CMAKE_BUILD_TYPE": "Release", "CMAKE_MAKE_PROGRAM": Path(ninja.BIN_DIR) / "ninja"}
    program = Path(cmake.CMAKE_BIN_DIR) / "cmake"
    run(program, "-S", HERE, "-B", folder, "-G", "Ninja", *(f"-D{key}={value}" for key, value in settings.items()))
    run(program, "--build", folder, "--target", target)
    return folder / target


def run_on_server(paths, server, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "emulation.remote_core", "-rp", *arguments]
    return run(*command, CORE_SERVER=server, CORE_SERVER_PATHS=" ".join(paths), LOCAL_CORE=_core.__file__)


def without(tests, paths, *keywords):
    """pytest's arguments that leave out these tests on these paths, and all tests with these keywords."""
    unwanted = [*keywords, *(f"{test} and {path}" for test in tests for path in paths)]
    return ["-k", " and ".join(f"not ({each})" for each in unwanted)]


def run_kernel_tests(paths, server, matmul_only=()):
    files = [f"tests/kernels/{name}" for name in MATMUL_TESTS + OTHER_TESTS]
    report = run_on_server(paths, server, "--noconftest", *files, *without(OTHER_TESTS, matmul_only))
    assert all(f"test_product_matches_float64[70-1280-q6_k-{path}]" in report for path in paths)


def build_for_arm(folder, compiler, **settings):
    need("g++-aarch64-linux-gnu, clang and qemu-user", "aarch64-linux-gnu-g++", "clang++", "qemu-aarch64")
    arm = {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": "aarch64", "CMAKE_EXE_LINKER_FLAGS": "-static"}
    arm |= {"CMAKE_CXX_COMPILER": compiler, "CMAKE_CXX_COMPILER_TARGET": "aarch64-linux-gnu"}
    return build(folder, "core_server", **arm, **settings)


def check_recorded_bits(paths, server, matmul_only=()):
    selection = without(["converted_file"], matmul_only, "qwen4exp")  # The server has no disk tables.
    report = run_on_server(paths, server, "--noconftest", "tests/same_bits/test_checksums.py", *selection)
    assert all(f"test_a_format[q4_k-{path}]" in report for path in paths)
    assert "test_a_converted_file" in report or set(paths) <= set(matmul_only)


@pytest.mark.skipif("i8mm" in PATHS, reason="the other tests run them on this CPU")
def test_the_arm_paths_under_qemu(tmp_path):
    """`make test-arm` tests optimised builds. This one has no generic path, and offers `neon` in its place."""
    server = build_for_arm(tmp_path, "clang++", UNOPTIMISED=True)
    # The two paths differ only in their integer products.
    check_recorded_bits(["i8mm", "neon"], f"qemu-aarch64 -cpu max '{server}'", matmul_only=["neon"])
    assert run("qemu-aarch64", "-cpu", "max", server, "paths").split() == ["i8mm", "neon", "neon"]
    assert run("qemu-aarch64", "-cpu", "neoverse-n1", server, "paths").split() == ["neon", "neon"]


@pytest.mark.skipif("avx2" not in PATHS, reason="the emulation runs on AVX2")
def test_vnni_through_emulated_intrinsics(tmp_path):
    """`zen4` runs all the instructions that `avx512` does."""
    paths = [path for path in ("zen4", "avxvnni") if path not in PATHS or os.environ.get("EMULATE_ALL")]
    if not paths:
        pytest.skip("the other tests run them on this CPU")
    need("libsimde-dev and clang", "/usr/include/simde/x86/avx512.h", "clang++")
    # GCC is far slower to compile vectors that are wider than the CPU's.
    server = build(tmp_path, "vnni_server", CMAKE_CXX_COMPILER="clang++")
    # `avxvnni` is `avx2` with other integer products.
    run_kernel_tests(paths, f"'{server}'", matmul_only=["avxvnni"])
    check_recorded_bits(paths, f"'{server}'", matmul_only=["avxvnni"])


@pytest.mark.skipif("avx2" not in PATHS or sys.platform != "linux", reason="Wine runs the AVX2 path on Linux")
def test_the_core_for_windows_under_wine(tmp_path):
    """`make test-windows` tests the real wheel. This links MinGW's C++ library, since Zig must compile its own."""
    need("wine, clang, lld and g++-mingw-w64-x86-64-posix", "wine", "clang++", "lld", "x86_64-w64-mingw32-g++-posix")
    library = Path(run("x86_64-w64-mingw32-g++-posix", "-print-libgcc-file-name").strip()).parent
    # MinGW's own linker takes ten seconds. Clang's objects and the library both define type_info's ==.
    linking = f"-fuse-ld=lld -static -L{library} -Wl,--allow-multiple-definition"
    windows = {"CMAKE_SYSTEM_NAME": "Windows", "CMAKE_SYSTEM_PROCESSOR": "AMD64", "CMAKE_CXX_COMPILER": "clang++"}
    windows |= {"CMAKE_CXX_COMPILER_TARGET": "x86_64-w64-mingw32", "CMAKE_EXE_LINKER_FLAGS": linking}
    headers = f"-nostdinc++ -isystem {library}/include/c++ -isystem {library}/include/c++/x86_64-w64-mingw32"
    server = build(tmp_path, "core_server", CMAKE_CXX_FLAGS=f"{headers} -femulated-tls -pthread", **windows)
    wine = f"env WINEPREFIX='{tmp_path}/wine' WINEDEBUG=-all WINEDLLOVERRIDES=mscoree,mshtml= wine '{server}.exe'"
    check_recorded_bits(["avx2"], wine)
