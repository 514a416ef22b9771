"""Builds the wheel that needs nothing but Python, and prints its path. ./run package runs this."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import licences

ROOT = Path(__file__).resolve().parent.parent
LIMIT_MIB = 50


def run_module(*arguments: str | Path) -> None:
    """Silent unless it fails. auditwheel looks for patchelf on $PATH, and it lies beside this Python."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        env={**os.environ, "PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{done.stdout}\nerror: {arguments[0]} {arguments[1]} failed")


def only(folder: Path, pattern: str = "*") -> Path:
    (path,) = folder.glob(pattern)
    return path


def compile_wheel(cmake_dir: Path, output: Path) -> Path:
    """It still uses the system's libraries. Here the programs are a must, whereas pip alone may leave them out."""
    settings = [f"build-dir={cmake_dir}", "cmake.define.APIARY_PROGRAMS=ON"]
    if cmake_options := os.environ.get("APIARY_CMAKE_OPTIONS", "").split():
        settings.append(f"cmake.args={';'.join(cmake_options)}")
    options = [f"--config-settings={setting}" for setting in settings]
    run_module("pip", "wheel", "--no-deps", "--no-build-isolation", *options, "--wheel-dir", output, ROOT)
    return only(output)


def unpack(wheel: Path, output: Path) -> Path:
    run_module("wheel", "unpack", wheel, "--dest", output)
    return only(output)


def build(build_dir: Path, work: Path) -> Path:
    cmake_dir = build_dir / "wheel"
    plain = compile_wheel(cmake_dir, work / "plain")
    run_module("auditwheel", "repair", plain, "--zip-compression-level", "0", "--wheel-dir", work / "repaired")
    tree = unpack(only(work / "repaired"), work / "tree")
    toolkit = licences.cuda_toolkit(cmake_dir) if (tree / "apiary/libapiary_cuda.so").exists() else None
    if not toolkit:
        print("warning: this wheel has no CUDA module, since it was built without a CUDA toolkit", file=sys.stderr)

    carried = licences.originals(tree / "apiary.libs", unpack(plain, work / "plain-tree")) | licences.of_report(
        cmake_dir
    )
    compiled_in = licences.headers(cmake_dir, ROOT)
    licences.write(only(tree, "*.dist-info") / "licenses", carried, compiled_in, toolkit)

    run_module("wheel", "pack", tree, "--dest-dir", work)
    wheel = only(work, "*.whl")
    run_module("auditwheel", "show", wheel)
    if (size_mib := wheel.stat().st_size / 2**20) >= LIMIT_MIB:
        sys.exit(f"error: the wheel would have {size_mib:.1f} MiB, and the limit is {LIMIT_MIB}")
    for old in build_dir.glob("apiary-*.whl"):
        old.unlink()
    return Path(shutil.move(wheel, build_dir))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build_dir", type=Path)
    build_dir = parser.parse_args().build_dir.resolve()
    with tempfile.TemporaryDirectory() as work:
        try:
            print(build(build_dir, Path(work)))
        except licences.UnknownLicence as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
