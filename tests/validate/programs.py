"""Runs `sim` and `real` on scenarios that are given as dictionaries."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from validate.network import Network, output_of

Scenario = dict[str, Any]
Metrics = dict[str, float]
LIMIT_S = 3600


def toml_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    return json.dumps(value)


def program(name: str) -> str:
    return os.path.join(os.environ["APIARY_BIN"], name)


@dataclass(frozen=True)
class Runner:
    database: Path

    def run(self, name: str, scenario: Scenario, flags: Sequence[str], network: Network | None) -> Metrics:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "scenario.toml")
            path.write_text("".join(f"{key} = {toml_value(value)}\n" for key, value in scenario.items()))
            command = [program(name), "--scenario", str(path), "--json", "--db", str(self.database), *flags]
            output = network.launch(command) if network else output_of(command, LIMIT_S)
        return dict(json.loads(output)["metrics"])

    def sim(self, scenario: Scenario, *flags: str) -> Metrics:
        return self.run("sim", scenario, flags, None)

    def real(self, scenario: Scenario, *flags: str, network: Network | None = None) -> Metrics:
        return self.run("real", scenario, ["--device", "cpu", *flags], network)


def calibrate(path: Path) -> str:
    output_of([program("real"), "calibrate", "--device", "cpu", "--output", str(path)], LIMIT_S)
    return str(path)
