"""What a user of the wheel does, on a machine with only Python. wheel.sh runs this in its Debian root."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path

TIMEOUT_S = 300
APIARY = str(Path(sys.executable).with_name("apiary"))
PACKAGES = Path(sysconfig.get_path("platlib"))
MODULE = PACKAGES / "apiary/libapiary_cuda.so"
OF_EVERY_SYSTEM = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s|z)\.so")

TWO_PEERS = """
import apiary
with apiary.DHT() as first, apiary.DHT(first.get_visible_maddrs()) as second:
    first.store("key", 7, apiary.get_dht_time() + 60)
    print(second.get("key").value)
"""
# Without a GPU there is no tensor on one, so the averager is only told that it has such.
OPEN_GPU = """
import numpy, apiary, apiary.averager
apiary.averager.device_of = lambda tensors: "cuda:0"
apiary.averager.wait_for = lambda device: None
with apiary.DHT() as dht:
    apiary.DecentralizedAverager([numpy.zeros(1, "float32")], dht, prefix="gpu")
"""
USERS_OF_A_GPU = [[APIARY, "real", "--preset", "ffn_forward", "--device", "cuda"], [sys.executable, "-c", OPEN_GPU]]


class Skipped(Exception):
    pass


def run(*command: str | Path, status: int = 0, **variables: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert done.returncode == status, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr[-3000:]}"
    return done


def programs_run_and_record() -> None:
    run(APIARY, "sim", "--preset", "dht_32peers")
    run(APIARY, "real", "--preset", "ffn_forward", "--duration", "2s")
    lines = run(sys.executable, "-m", "apiary", "results", "export", "--json").stdout.splitlines()
    runs = [json.loads(line) for line in lines]
    assert [(row["backend"], row["status"]) for row in runs] == [("sim", "ok"), ("real", "ok")], runs


def libraries_come_from_the_wheel() -> None:
    """Python brings OpenSSL and SQLite to the system, so that running is no proof."""
    package = PACKAGES / "apiary"
    for file in [*package.glob("bin/*"), package / "libapiary.so", *package.glob(MODULE.name)]:
        for name, path in re.findall(r"(\S+) => (\S+)", run("ldd", file).stdout):
            is_carried = Path(path).resolve().parent == PACKAGES / "apiary.libs"
            assert is_carried or OF_EVERY_SYSTEM.match(name), f"{file.name} takes {name} from {path}"


def each_library_has_its_licence() -> None:
    (folder,) = PACKAGES.glob("apiary-*.dist-info/licenses")
    rows = [line.split("  ") for line in (folder / "INDEX.txt").read_text().splitlines()]
    licences = {row[0]: folder / row[-1] for row in rows}
    for file in [*(PACKAGES / "apiary.libs").iterdir(), *MODULE.parent.glob(MODULE.name)]:
        name = str(file.relative_to(PACKAGES))
        assert name in licences and "copyright" in licences[name].read_text().lower(), f"{name} has no licence"
    assert "Interactive Data Lab" in licences["apiary/bin/results (Vega)"].read_text()


def the_package_needs_no_torch_and_no_files_of_openssl() -> None:
    assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("numpy")
    assert run(sys.executable, "-c", TWO_PEERS, OPENSSL_CONF="/none", OPENSSL_MODULES="/none").stdout == "7\n"


def the_package_works_beside_another_openssl() -> None:
    for mode in ("RTLD_LOCAL", "RTLD_GLOBAL"):
        before = f"import ctypes, ssl; ctypes.CDLL('libcrypto.so.3', ctypes.{mode})"
        assert run(sys.executable, "-c", before + TWO_PEERS + "ssl.create_default_context()").stdout == "7\n"


def the_library_brings_no_openmp() -> None:
    """PyTorch has a runtime of its own, and two would compete for the cores."""
    assert not re.search(r"lib[gi]?omp", run("ldd", PACKAGES / "apiary/libapiary.so").stdout)


def a_signal_reaches_the_program() -> None:
    command = [APIARY, "real", "dht"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as peer:
        assert peer.stdout and peer.stdout.readline().startswith("ready")
        peer.send_signal(signal.SIGTERM)
        assert peer.wait(TIMEOUT_S) == 0


def what_is_not_carried_is_refused_with_the_reason() -> None:
    transfer = ["--preset", "transfer", "--sizes", "4B", "--transports", "ucx"]
    assert "UCX cannot be loaded" in run(APIARY, "real", *transfer, status=2).stderr
    assert "no NVIDIA driver" in run(*USERS_OF_A_GPU[0], status=2).stderr


def the_diloco_example_trains() -> None:
    command = [sys.executable, "diloco.py", "--workers", "2"]
    with subprocess.Popen([*command, "--shard", "0", "--out", "0.pt"], stdout=subprocess.PIPE, text=True) as first:
        try:
            assert first.stdout
            second = run(*command, "--shard", "1", "--out", "1.pt", "--initial_peers", *first.stdout.readline().split())
            losses = [json.loads(line)["held_out_loss"] for line in first.stdout]
            assert first.wait(TIMEOUT_S) == 0
        finally:
            first.kill()
    assert "Warning" not in second.stderr, second.stderr
    assert min(losses) < 0.8 * losses[0], losses
    same = "a, b = torch.load('0.pt'), torch.load('1.pt'); assert all(torch.equal(a[name], b[name]) for name in a)"
    run(sys.executable, "-c", f"import torch; {same}")
    print(f"  torch {importlib.metadata.version('torch')}; the loss fell from {losses[0]:.4f} to {losses[-1]:.4f}")


def libraries_that_opening_a_gpu_loads() -> Iterator[tuple[list[Path], str]]:
    """For `apiary real` and for the library: those files, and the error. An empty library stands in for the driver."""
    if not MODULE.exists():
        raise Skipped("this wheel has no CUDA module")
    Path("driver").mkdir(exist_ok=True)
    shutil.copyfile(next(Path("/usr/lib").glob("*/libdl.so.2")), "driver/libcuda.so.1")
    # With the variable set but empty, the emulation too searches for a real cuBLAS.
    variables = {"LD_LIBRARY_PATH": os.path.abspath("driver"), "LD_DEBUG": "libs", "APIARY_CUBLAS": ""}
    for command, status in zip(USERS_OF_A_GPU, (2, 1), strict=True):
        errors = run(*command, status=status, **variables).stderr
        loaded = [Path(path).resolve() for path in re.findall(r"calling init: (.*)", errors)]
        yield loaded, "\n".join(re.findall(r".*no usable GPU.*", errors))


def the_cuda_module_is_found_and_loads() -> None:
    for loaded, error in libraries_that_opening_a_gpu_loads():
        assert MODULE in loaded and "driver version is insufficient" in error, error


@contextlib.contextmanager
def emulation_as_the_module() -> Iterator[None]:
    if not MODULE.exists():
        raise Skipped("this wheel has no CUDA module")
    kept = MODULE.rename(MODULE.with_suffix(".kept"))
    try:
        shutil.copyfile("emulated_cuda.so", MODULE)
        yield
    finally:
        kept.replace(MODULE)


def the_cublas_of_pytorch_is_found() -> None:
    """The module asks for a GPU first, so its sources on an emulated one take its place. cuBLAS then cannot start."""
    with emulation_as_the_module():
        for loaded, error in libraries_that_opening_a_gpu_loads():
            cublas = [path for path in loaded if path.name.startswith("libcublas.so")]
            assert cublas and cublas[0].is_relative_to(PACKAGES / "nvidia") and "start cuBLAS" in error, error
    print(f"  {cublas[0].relative_to(PACKAGES)}")


STEPS: dict[str, list[Callable[[], None]]] = {
    "alone": [
        programs_run_and_record,
        libraries_come_from_the_wheel,
        each_library_has_its_licence,
        the_package_needs_no_torch_and_no_files_of_openssl,
        the_package_works_beside_another_openssl,
        the_library_brings_no_openmp,
        a_signal_reaches_the_program,
        what_is_not_carried_is_refused_with_the_reason,
    ],
    "with-torch": [the_diloco_example_trains, the_cuda_module_is_found_and_loads, the_cublas_of_pytorch_is_found],
}

if __name__ == "__main__":
    failures = 0
    for step in STEPS[sys.argv[1]]:
        title = step.__name__.replace("_", " ")
        try:
            step()
            print(f"passed: {title}", flush=True)
        except Skipped as reason:
            print(f"skipped: {title}: {reason}", flush=True)
        except AssertionError as error:
            print(f"FAILED: {title}: {error}", flush=True)
            failures += 1
    sys.exit(1 if failures else 0)
