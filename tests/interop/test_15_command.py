"""The command `apiary`, over the programs of this build. `./run package --check` tries a real wheel."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ["APIARY_BIN"])
# A command without its prefix: indented, in backquotes or after a pipe.
BARE_COMMAND = re.compile(r"(^ {0,2}(?=results )|^  |`|\| )(sim|real|results)[ `]", re.MULTILINE)
HELPS = [
    *("sim", "sim explore", "real", "real average", "real calibrate", "real server", "real survey", "real train"),
    "results",
    *(f"real dht {word}" for word in ("", "get", "put", "id")),
    *(f"results {word}" for word in ("list", "show", "compare", "query", "export", "import", "merge", "report")),
]


@pytest.fixture
def site(tmp_path):
    shutil.copytree(ROOT / "api/python/apiary", tmp_path / "apiary")
    (tmp_path / "apiary/bin").mkdir()
    return tmp_path


def apiary(site, *arguments, **variables):
    command = [sys.executable, "-m", "apiary", *arguments]
    return subprocess.run(command, cwd=site, env={**os.environ, **variables}, capture_output=True, text=True)


def as_typed(line, folder):
    """Starts a program as the command does, without the time that Python takes."""
    name, *arguments = line.split()
    done = subprocess.run(
        [f"apiary {name}", *arguments], executable=BIN / name, cwd=folder, capture_output=True, text=True
    )
    return done.stdout + done.stderr


def test_the_status_and_the_name_are_the_programs(site):
    (site / "apiary/bin/results").symlink_to(BIN / "results")
    done = apiary(site, "results", "compare")
    assert done.returncode == 2 and f"it is: {Path(sys.executable).name} -m apiary results compare A B" in done.stderr


def test_the_program_takes_the_process_with_default_signals_and_the_folders_of_nvidia(site):
    program = site / "apiary/bin/real"
    program.write_text('#!/bin/sh\necho $PPID "$1" "$PYTHONPATH" $(grep SigIgn /proc/$$/status)\nkill -TERM $$\n')
    program.chmod(0o755)
    (site / "nvidia").mkdir()  # on sys.path as the working folder, which no variable names
    (site / "nvidia/__init__.py").touch()
    done = apiary(site, "real", "--help", PYTHONPATH="/mine")
    parent, argument, path, _, ignored = done.stdout.split()
    assert (done.returncode, int(parent), argument) == (-signal.SIGTERM, os.getpid(), "--help")
    assert path.startswith(f"{site}:") and path.endswith(":/mine")
    assert not int(ignored, 16) & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)


def test_a_wrong_command_and_a_missing_program_are_explained(site):
    wrong, missing = apiary(site, "simulate"), apiary(site, "sim")
    assert wrong.returncode == 2 and 'no command "simulate"' in wrong.stderr and "apiary sim --preset" in wrong.stderr
    assert missing.returncode == 1 and "only the library could be built" in missing.stderr


def test_help_and_messages_name_commands_as_they_are_typed(tmp_path):
    for line in HELPS:
        text = as_typed(f"{line} --help", tmp_path)
        assert f"apiary {line.split()[0]} " in text and not BARE_COMMAND.search(text), text
    as_typed("sim --preset nop", tmp_path)
    assert "  apiary sim --scenario <(apiary results show 1 " in as_typed("results show", tmp_path)
    assert "; `apiary results list` shows" in as_typed("results show 9", tmp_path)
    assert "apiary real dht get KEY" in as_typed("real dht get", tmp_path)


def test_the_manual_never_gives_the_bare_name_to_pip():
    """On PyPI it is another project's."""
    bare_name = re.compile(r"""pip3? install[^`\n]* ['"]?apiary(\[\w+\])?(['"`=<>]| (?!@)|$)""", re.MULTILINE)
    assert bare_name.search("pip install -U 'apiary[torch]'") and bare_name.search("pip install apiary")
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py"), *ROOT.glob("api/python/*/*.py")]
    assert [file.name for file in files if bare_name.search(file.read_text())] == []
