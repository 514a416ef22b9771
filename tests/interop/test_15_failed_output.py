"""The Python commands report a failed write, as tests/scenarios/failed_output_test.c shows for the programs."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("module", ["apiary", "apiary.server_command"])
def test_help_that_cannot_be_written_is_an_error(module):
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-u", "-m", module, "--help"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert done.returncode != 0 and done.stderr.startswith("error: ") and "No space left" in done.stderr
