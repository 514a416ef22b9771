"""The two builds of Apiary that are compared: this tree's, and the released commit's."""

import os
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Build:
    programs: Path
    database: str | None
    label: str
    commit: str | None = None  # set only for the release, which is built outside git and so does not know it
    environment: dict[str, str] = field(default_factory=dict)  # makes C and Python programs load this build's library

    def program(self, name: str, *arguments: str) -> list[str]:
        command = [str(self.programs / name), *arguments]
        return command + (["--db", self.database] if self.database and not name.startswith("bench_") else [])


def current_build(database: str | None, label: str) -> Build:
    return Build(Path(os.environ["APIARY_BIN"]), database, label)


def released_build(database: str, label: str) -> Build | None:
    """Returns None if ./run could not build the release.

    It gets its own database, since it may not know a newer schema.
    """
    tree = os.environ.get("APIARY_RELEASE")
    if not tree:
        return None
    first_in_path = {"LD_LIBRARY_PATH": f"{tree}/build/lib", "PYTHONPATH": f"{tree}/api/python"}
    environment = {name: ":".join(filter(None, [first, os.environ.get(name)])) for name, first in first_in_path.items()}
    environment["APIARY_LIBRARY"] = f"{tree}/build/lib/libapiary.so"
    return Build(Path(tree, "build/bin"), database, label, os.environ["APIARY_RELEASE_COMMIT"], environment)
