"""Runs the comparisons of docs/accuracy.md, and writes their tables and plot. Also runs checks on shaped links."""

import argparse
import json
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from validate.coming_back import check_coming_back
from validate.congested import compare_congested
from validate.consensus import compare_consensus
from validate.downloads import check_downloads
from validate.machine import compare_connections, compare_local, compare_shaped
from validate.network import NetworkError
from validate.plot import write_plot
from validate.programs import Runner
from validate.published import compare_published, fit_profile
from validate.section import ERROR_MAX, MEDIAN_ERROR_MAX, Point, Section, median_error
from validate.slow_links import check_slow_links
from validate.survey import compare_survey
from validate.tables import TableError
from validate.two_sites import compare_two_sites

ROOT = Path(__file__).resolve().parents[2]
NEEDS = {
    "published": ("hivemind_averaging_rounds.csv", "gcp_single_stream.csv"),
    "consensus": ("moshpit_iterations.csv",),
}
COMPARISONS: dict[str, Callable[[Runner, argparse.Namespace], Section]] = {
    "local": lambda runner, options: compare_local(runner, options.output, options.rounds),
    "shaped": lambda runner, options: compare_shaped(runner, options.output, options.rounds),
    "congested": lambda runner, options: compare_congested(runner, options.output, options.rounds),
    "connections": lambda runner, options: compare_connections(runner, options.output, options.rounds),
    "two_sites": lambda runner, options: compare_two_sites(runner, options.output),
    "survey": lambda runner, options: compare_survey(runner, options.output, options.rounds),
    "published": lambda runner, options: compare_published(runner, options.data),
    "consensus": lambda runner, options: compare_consensus(runner, options.data, options.rounds),
}
# These do not involve the simulator, so their tables are only printed.
CHECKS: dict[str, Callable[[], Section]] = {
    "slow_links": check_slow_links,
    "coming_back": check_coming_back,
    "downloads": check_downloads,
}
# These run on this machine, and have targets in common.
REAL = ("local", "shaped", "congested", "connections", "two_sites")
NAMES = [*COMPARISONS, *CHECKS]


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "./run validate",
        description="Compares the simulator with real and with published runs, and checks averaging on slow links, "
        "peers that come back, and downloads. Exits with 1 if a target is missed.",
        epilog="Example: ./run validate local published --data ~/tables",
    )
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; default: all that can run")
    parser.add_argument("--data", type=Path, help="the folder with the published tables that docs/accuracy.md names")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each case of a comparison (3)")
    parser.add_argument("--output", type=Path, default=ROOT / "build/validation", help="a folder (build/validation)")
    parser.add_argument("--write_docs", action="store_true", help="put the folder's tables and plot into docs/")
    parser.add_argument("--fit", action="store_true", help="only fit the constants of hivemind-t4, and print them")
    options = parser.parse_args()
    if set(options.names) - set(NAMES) or options.rounds < 1:
        parser.error(f"the names are {', '.join(NAMES)}, and there is at least one round")
    if not options.names and not options.data and not options.fit:
        print(f"Without --data, these are skipped: {', '.join(NEEDS)}.", file=sys.stderr)
    options.names = (
        ["published"] if options.fit else options.names or [name for name in NAMES if options.data or name not in NEEDS]
    )
    for name in options.names:
        for table in NEEDS.get(name, ()):
            if not options.data or not (options.data / table).is_file():
                parser.error(f"{name} needs --data FOLDER, with {table} in it")
    return options


def load_sections(folder: Path) -> dict[str, Section]:
    """Loads the results in the folder, earlier commands' too, so that the comparisons can be run one at a time."""
    sections = {}
    for name in COMPARISONS:
        if (folder / f"{name}.json").exists():
            fields = json.loads((folder / f"{name}.json").read_text())
            points = {series: [Point(**point) for point in each] for series, each in fields["points"].items()}
            sections[name] = Section(**fields | {"points": points})
    return sections


def summarize(sections: dict[str, Section]) -> Section:
    summary = Section(["real cases", "count", "median error", "largest error"])
    groups = {series: points for name in REAL for series, points in sections[name].points.items()}
    groups["all"] = [point for points in groups.values() for point in points]
    largest = {series: max(abs(point.error) for point in points) for series, points in groups.items()}
    for series, points in groups.items():
        summary.rows.append([series, str(len(points)), f"{median_error(points):.1%}", f"{largest[series]:.1%}"])
    summary.check_target("Median error", median_error(groups["all"]), MEDIAN_ERROR_MAX)
    summary.check_target("Largest error", largest["all"], ERROR_MAX)
    return summary


def write_report(folder: Path, sections: dict[str, Section], into_docs: bool) -> None:
    page = (ROOT / "docs/accuracy.md").read_text()
    for name, section in sections.items():
        place = re.search(f"<!-- {name} -->\n(.*?)<!-- end -->", page, re.DOTALL)
        assert place, f"docs/accuracy.md has no place for {name}"
        page = f"{page[: place.start(1)]}{section.markdown()}\n{page[place.end(1) :]}"
    points = {series: each for section in sections.values() for series, each in section.points.items()}
    tables = (f"## {name}\n\n{section.markdown()}\n\n" for name, section in sections.items())
    (folder / "accuracy.md").write_text("".join(tables) + "![errors](accuracy.svg)\n")
    write_plot(points, folder / "accuracy.svg")
    if into_docs:
        (ROOT / "docs/accuracy.md").write_text(page)
        write_plot(points, ROOT / "docs/accuracy.svg")
    print(f"The tables, the plot and the runs are in {folder}.", file=sys.stderr)


def main() -> int:
    options = read_options()
    options.output.mkdir(parents=True, exist_ok=True)
    runner = Runner(options.output / "runs.db")
    if options.fit:
        print(fit_profile(runner, options.data))
        return 0
    missed = False
    for name in options.names:
        if name in CHECKS:
            section = CHECKS[name]()
        else:
            section = COMPARISONS[name](runner, options)
            (options.output / f"{name}.json").write_text(json.dumps(asdict(section)))
        print(f"## {name}\n\n{section.markdown()}\n", flush=True)
        missed |= section.missed
    sections = load_sections(options.output)
    if set(REAL) <= set(sections):
        sections["summary"] = summarize(sections)
        if set(REAL) & set(options.names):
            print(f"## summary\n\n{sections['summary'].markdown()}\n", flush=True)
            missed |= sections["summary"].missed
    if options.write_docs or set(options.names) & set(COMPARISONS):
        write_report(options.output, sections, options.write_docs)
    return int(missed)


try:
    sys.exit(main())
except (TableError, NetworkError, OSError) as error:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(2 if isinstance(error, TableError) else 1)
