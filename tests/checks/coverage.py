"""./run coverage: measures with gcov which lines of the protocols the tests and `sim explore` execute."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ["net/dht", "net/moe", "net/averaging", "net/transfer"]
TARGET = 0.9
SEEDS = 1000
# The other tests take time and add no coverage of these folders.
TESTS = "@(dht|experts|mixture|averag|transfer|wire|properties|live_|library|access)!(*at_scale)/*"


def count_lines(build: Path) -> dict[Path, dict[int, int]]:
    counts: dict[Path, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    gcno_files = [path for folder in FOLDERS for path in build.glob(f"CMakeFiles/*.dir/{folder}/**/*.gcno")]
    output = subprocess.run(["gcov", "--json-format", "--stdout", *gcno_files], capture_output=True, check=True).stdout
    for document in output.splitlines():
        for file in json.loads(document)["files"]:
            for line in file["lines"]:
                counts[(build / file["file"]).resolve()][line["line_number"]] += line["count"]
    return counts


def main(arguments: list[str]) -> int:
    if arguments not in ([], ["--missed"]):
        sys.exit("Usage: ./run coverage [--missed]; the flag lists the lines that were never executed")
    binaries = Path(os.environ["APIARY_BIN"])
    for old in binaries.parent.rglob("*.gcda"):
        old.unlink()
    subprocess.run([binaries / "apiary_tests", "--timeout", "300", "--filter", TESTS], check=True)
    explore: list[str | Path] = [binaries / "sim", "explore", "--runs", str(SEEDS), "--output", binaries.parent]
    subprocess.run(explore, check=True, stdout=subprocess.DEVNULL)
    counts = count_lines(binaries.parent)
    shares = []
    for folder in FOLDERS:
        files = {path: lines for path, lines in sorted(counts.items()) if path.parent == ROOT / folder}
        total = sum(len(lines) for lines in files.values())
        executed = sum(count > 0 for lines in files.values() for count in lines.values())
        shares.append(executed / max(total, 1))
        print(f"{folder:14} {shares[-1]:6.1%} of {total} lines")
        for path, lines in files.items():
            if arguments and (missed := sorted(number for number, count in lines.items() if not count)):
                print(f"  {path.name}:", *missed)
    return 0 if min(shares) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
