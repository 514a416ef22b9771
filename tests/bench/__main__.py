"""Runs the comparisons in rounds, and prints the table of docs/performance.md."""

import argparse
import sys
import tempfile
from pathlib import Path

from bench import cases, fault_tolerance, joining, modules, planning, relay, simulator, training, transfer
from bench.builds import current_build, released_build
from bench.processes import RunError
from bench.runner import Runner
from bench.table import HEADER, NOISE_ALLOWANCE, Table

CASES = (
    cases.CASES
    | simulator.CASES
    | fault_tolerance.CASES
    | joining.CASES
    | planning.CASES
    | relay.CASES
    | training.CASES
    | transfer.CASES
    | modules.CASES
)
ONE_ROUND_ONLY = (
    cases.ONE_ROUND_ONLY | set(joining.CASES) | set(planning.CASES) | {"sim_training"} | transfer.BY_NAME_ONLY
)
CONGESTION_CONTROL = Path("/proc/sys/net/ipv4/tcp_congestion_control")  # ./run gives us a network namespace of our own


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "./run bench",
        description="Exits with 1 if a target is missed.",
        epilog="Example: ./run bench nop dht --skip others",
    )
    parser.add_argument(
        "cases", nargs="*", help=f"any of {', '.join(CASES)}; default: all but {', '.join(transfer.BY_NAME_ONLY)}"
    )
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of this many (3)")
    parser.add_argument(
        "--skip",
        action="append",
        choices=("others", "release"),
        default=[],
        help="leave out the other implementations, which take most of the time, or the released commit",
    )
    parser.add_argument("--label", default="bench", help="of the runs in the database; the release's get LABEL-release")
    parser.add_argument("--db", help="default $APIARY_DB, else results.db")
    options = parser.parse_args()
    if set(options.cases) - set(CASES) or options.rounds < 1:
        parser.error(f"the cases are {', '.join(CASES)}, and there is at least one round")
    return options


def compare(runner: Runner, names: list[str], round_count: int) -> int:
    """Runs the cases, prints their table, and returns the number of missed targets."""
    table = Table()
    print(HEADER, flush=True)
    for name in names:
        rounds = []
        for number in range(1 if name in ONE_ROUND_ONLY else round_count):
            runner.round = number
            rounds.append(CASES[name](runner))
        for rows in zip(*rounds, strict=True):
            print(*table.lines(rows), sep="\n", flush=True)
    if "machine" in runner.latest:  # Some cases record no run.
        print(f"\nMeasured on {runner.latest['machine'].split(': ', 1)[-1]}.")
    if runner.release:
        print(f"The release is {runner.release.commit}. Within {NOISE_ALLOWANCE:.0%} of it counts as noise.")
    return table.missed


def main() -> int:
    options = parse_options()
    # Apiary asks for Reno on loopback, where BBR halves the rate. To be fair, the other programs get Reno too.
    CONGESTION_CONTROL.write_text("reno")
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(
            current_build(options.db, options.label),
            None if "release" in options.skip else released_build(f"{folder}/release.db", f"{options.label}-release"),
            with_others="others" not in options.skip,
        )
        names = options.cases or [name for name in CASES if name not in transfer.BY_NAME_ONLY]
        return 1 if compare(runner, names, options.rounds) else 0


try:
    sys.exit(main())
except RunError as error:
    sys.exit(str(error))
