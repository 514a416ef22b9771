"""The HTML page of `results report`, opened in headless Chromium with no network."""

import json
import os
import re
import shutil
import subprocess

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium")]

INSPECTION_SCRIPT = """<script>
const header = [...document.querySelectorAll("th")].find((cell) => cell.textContent === "seed");
const seeds = () => [...document.querySelectorAll("tbody tr")].map((row) => +row.cells[header.cellIndex].textContent);
const found = {background: getComputedStyle(document.body).backgroundColor, injected: window.injected ?? false};
found.orders = [1, 2].map(() => (header.querySelector("button").click(), seeds()));
found.widths = [...document.querySelectorAll("svg")].map((svg) => svg.getBoundingClientRect().width);
document.title = JSON.stringify(found);
</script>"""


@pytest.mark.parametrize(
    ("flags", "background"), [([], "rgb(255, 255, 255)"), (["--force-dark-mode"], "rgb(20, 23, 26)")]
)
def test_the_table_sorts_the_charts_show_and_a_label_stays_text(tmp_path, flags, background):
    def run(program, *arguments):
        return subprocess.check_output(
            [os.path.join(os.environ["APIARY_BIN"], program), *arguments], cwd=tmp_path, env={}
        )

    for seed in "9", "100", "10":
        run("sim", "--preset", "averaging_16peers", "--seed", seed, "--label", "</script><script>injected=1</script>")
    (tmp_path / "page.html").write_bytes(run("results", "report", "-") + INSPECTION_SCRIPT.encode())
    browser = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}", "--dump-dom", *flags]
    page = subprocess.check_output([*browser, tmp_path / "page.html"], text=True, timeout=100)
    found = json.loads(re.search("<title>(.*?)</title>", page)[1])
    assert found["orders"] == [[9, 10, 100], [100, 10, 9]]
    assert (found["background"], found["injected"]) == (background, False)
    assert len(found["widths"]) >= 4 and min(found["widths"]) > 300
