"""The two versions of Apiary that the compatibility tests run: today's code, and the release that ./run has built."""

import functools
import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest


@dataclass(frozen=True)
class Version:
    name: str
    source: Path
    build: Path

    @property
    def real(self):
        return str(self.build / "bin/real")

    @property
    def library(self):
        return self.build / "lib/libapiary.so"

    @property
    def python_path(self):
        return self.source / "api/python"

    @functools.cached_property
    def package(self):
        """This version's `apiary` package on its own library. ctypes keeps the two libraries' symbols apart."""
        with (
            mock.patch.dict(sys.modules),
            mock.patch.dict(os.environ, APIARY_LIBRARY=str(self.library)),
            mock.patch.object(sys, "path", [str(self.python_path), *sys.path]),
        ):
            for name in [name for name in sys.modules if name.split(".")[0] == "apiary"]:
                del sys.modules[name]
            package = importlib.import_module("apiary")
        assert Path(package.__file__).is_relative_to(self.python_path)
        return package


TODAY = Version("today", Path(__file__).parents[2], Path(os.environ["APIARY_BIN"]).parent)
RELEASE = Version("release", Path(os.getenv("APIARY_RELEASE", "")), Path(os.getenv("APIARY_RELEASE_BUILD", "")))

needs_release = pytest.mark.skipif(
    not os.getenv("APIARY_RELEASE"),
    reason=f"the released commit {os.getenv('APIARY_RELEASE_COMMIT')} is missing: no git checkout, or a shallow clone",
)


def either_version(name):
    """Runs a test twice: with the argument `name` set to the release, and to today's code."""
    return pytest.mark.parametrize(name, [RELEASE, TODAY], ids=lambda version: f"{name}={version.name}")


def both_directions(first, second):
    """Runs a test twice, with the two named arguments set to different versions."""
    pairs = [(RELEASE, TODAY), (TODAY, RELEASE)]
    return pytest.mark.parametrize((first, second), pairs, ids=[f"{first}={pair[0].name}" for pair in pairs])
