"""The command `apiary`, which starts one of the programs that the wheel carries."""

import importlib.util
import os
import signal
import sys
from pathlib import Path

from apiary import __version__

PROGRAMS = {
    "sim": ("simulate a swarm", "--preset dht_32peers"),
    "real": ("run one on real sockets", "--preset ffn_forward --duration 2s"),
    "results": ("read the database of runs", "list"),
}
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2


def usage(command: str) -> str:
    rows = [f"  {name:8} {purpose:26} {command} {name} {example}" for name, (purpose, example) in PROGRAMS.items()]
    return "\n".join([f"Usage: {command} COMMAND [ARGUMENTS]", "", *rows, "", "Each command has its own --help."])


def fail(status: int, message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status


def show(text: str) -> int:
    """It bypasses Python's buffer, from which a failed write would come back as a traceback, or only at the exit."""
    try:
        with open(1, "w", closefd=False) as output:
            print(text, file=output)
    except OSError as error:
        return fail(EXIT_FAILED, f"cannot write to standard output: {error.strerror}")
    return 0


def environment() -> dict[str, str]:
    """The CUDA module looks for cuBLAS and NCCL along $PYTHONPATH, and only Python knows all of its package folders."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = [os.path.abspath(f"{path}/..") for path in (nvidia and nvidia.submodule_search_locations) or []]
    if not folders:
        return dict(os.environ)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))}


def become(name: str, command: str, arguments: list[str]) -> int:
    """The program replaces Python, so that it gets the signals and gives the exit status. Returns only if it cannot."""
    program = Path(__file__).parent / "bin" / name
    if not program.exists():
        return fail(
            EXIT_FAILED,
            f"this installation has no `{command} {name}`, since only the library could be built when it was made; "
            "`./run build` in the checkout installs what the programs need, and then pip builds them too",
        )
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # From its argv[0], the program learns how to name commands in its help and messages.
        os.execve(program, [f"{command} {name}", *arguments], environment())
    except OSError as error:
        return fail(EXIT_FAILED, f"{program} cannot be started: {error.strerror}")


def main(command: str = "apiary") -> int:
    name, *arguments = sys.argv[1:] or [""]
    if name in PROGRAMS:
        return become(name, command, arguments)
    if name in ("help", "--help", "-h", "--version"):
        return show(f"Apiary {__version__}" if name == "--version" else usage(command))
    if name:
        fail(EXIT_BAD_INPUT, f'there is no command "{name}"')
    print(usage(command), file=sys.stderr)
    return EXIT_BAD_INPUT


if __name__ == "__main__":
    sys.exit(main(f"{Path(sys.executable).name} -m apiary"))
