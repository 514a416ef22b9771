"""Runs the comparisons in rounds, and prints the table of docs/performance.md."""

import argparse
import sys
import tempfile
from pathlib import Path

from bench import cases, transfer
from bench.builds import current_build, released_build
from bench.contenders import Contenders
from bench.processes import RunError
from bench.table import HEADER, NOISE_ALLOWANCE, Table

CASES = cases.CASES | transfer.CASES
ONE_ROUND_ONLY = cases.ONE_ROUND_ONLY | transfer.BY_NAME_ONLY
CONGESTION_CONTROL = Path("/proc/sys/net/ipv4/tcp_congestion_control")  # of a network namespace of our own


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


def compare(contenders: Contenders, names: list[str], round_count: int) -> int:
    """Gives the number of targets that were missed."""
    table = Table()
    print(HEADER, flush=True)
    for name in names:
        rounds = []
        for number in range(1 if name in ONE_ROUND_ONLY else round_count):
            contenders.round = number
            rounds.append(CASES[name](contenders))
        for rows in zip(*rounds, strict=True):
            print(*table.lines(rows), sep="\n", flush=True)
    print(f"\nMeasured on {contenders.latest['machine'].split(': ', 1)[-1]}.")
    if contenders.release:
        print(f"The release is {contenders.release.commit}. Within {NOISE_ALLOWANCE:.0%} of it counts as noise.")
    return table.missed


def main() -> int:
    options = parse_options()
    # Apiary asks for Reno on loopback, where BBR halves the rate. The others get it too.
    CONGESTION_CONTROL.write_text("reno")
    with tempfile.TemporaryDirectory() as folder:
        contenders = Contenders(
            current_build(options.db, options.label),
            None if "release" in options.skip else released_build(f"{folder}/release.db", f"{options.label}-release"),
            with_others="others" not in options.skip,
        )
        names = options.cases or [name for name in CASES if name not in transfer.BY_NAME_ONLY]
        return 1 if compare(contenders, names, options.rounds) else 0


try:
    sys.exit(main())
except RunError as error:
    sys.exit(str(error))
