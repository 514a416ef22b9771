"""The HTML page of `results report`, opened in headless Chromium with no network."""

import itertools
import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium")]

MARKUP = "</script><script>injected=1</script><img src=x onerror=injected=1><!--"

# A test's script fills `found`. Vega draws in microtasks, which have run once a timer fires.
INSPECTION = """<script type=module>
const found = {}, all = (selector, within = document) => [...within.querySelectorAll(selector)];
const texts = (selector, within) => all(selector, within).map((node) => node.textContent);
const drawn = () => new Promise((resolve) => setTimeout(resolve));
const choose = (select, value) => ((select.value = value), select.dispatchEvent(new Event("change")), drawn());
await drawn();
%s
found.injected = window.injected ?? false;
found.broken = texts("figure .bad");
document.title = encodeURIComponent(JSON.stringify(found));
</script>"""


def run(folder, program, *arguments):
    return subprocess.check_output([os.path.join(os.environ["APIARY_BIN"], program), *arguments], cwd=folder, env={})


def inspect(folder, script, *flags):
    (folder / "page.html").write_bytes(run(folder, "results", "report", "-") + (INSPECTION % script).encode())
    browser = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={folder}", "--virtual-time-budget=5000"]
    page = subprocess.check_output([*browser, "--dump-dom", *flags, folder / "page.html"], text=True, timeout=100)
    found = json.loads(unquote(re.search("<title>(.*?)</title>", page)[1]))
    assert not found["injected"] and not found["broken"]
    return found


@pytest.mark.parametrize(
    ("flags", "background"), [([], "rgb(255, 255, 255)"), (["--force-dark-mode"], "rgb(20, 23, 26)")]
)
def test_the_table_sorts_the_charts_show_and_a_label_stays_text(tmp_path, flags, background):
    for seed in "9", "100", "10":
        run(tmp_path, "sim", "--preset", "averaging_16peers", "--seed", seed, "--label", MARKUP)
    script = """
        const header = all("th").find((cell) => cell.textContent === "seed");
        const seeds = () => all("tbody tr").map((row) => +row.cells[header.cellIndex].textContent);
        found.background = getComputedStyle(document.body).backgroundColor;
        found.orders = [1, 2].map(() => (header.querySelector("button").click(), seeds()));
        found.widths = all("svg").map((svg) => svg.getBoundingClientRect().width);
        found.legends = texts(".role-legend-label text");"""
    found = inspect(tmp_path, script, *flags)
    assert found["orders"] == [[9, 10, 100], [100, 10, 9]]
    assert found["background"] == background
    assert len(found["widths"]) >= 4 and min(found["widths"]) > 300
    assert "all-reduce" in found["legends"] and any("</script>" in legend for legend in found["legends"])


def test_the_reader_chooses_any_columns(tmp_path):
    odd, waiting = "__proto__", "group.<b>'us.waiting_s"
    with open(tmp_path / "runs.json", "w") as file:
        for rate, codec, repeat in itertools.product([1e8, 5e8], [odd, MARKUP], [1, 2, 6]):
            record = {"backend": "sim", "workload": "w", "scenario": MARKUP, "status": "ok", "swept": "uplink,codec"}
            record["params"] = {"uplink": rate, "codec": codec}
            record["metrics"] = {"cost": rate / 1e8, waiting: 600 * repeat, odd: 1}
            print(json.dumps(record | {"units": {"uplink": "bit/s", waiting: "s"}}), file=file)
    run(tmp_path, "results", "import", "runs.json")
    script = f"""
        const figure = all("figure")[0], [y, x] = all("select", figure), waiting = {json.dumps(waiting)};
        const look = () => ({{
            titles: texts(".role-axis-title text", figure), labels: texts(".role-axis-label text", figure),
            legend: texts(".role-legend-label text", figure),
            tooltips: all(".role-mark.mark-symbol path", figure).map((mark) => mark.__data__.tooltip)}});
        await choose(y, waiting);
        found.byUplink = look();
        await choose(x, "codec");
        found.byCodec = look();
        await choose(x, "cost");
        found.byCost = look();
        for (const name of [waiting, "label"])
            all("fieldset label").find((label) => label.textContent.trim() === name).click();
        found.headers = texts("th:not([hidden])");
        found.cells = texts("td:last-child");"""
    found = inspect(tmp_path, script)
    by_uplink, by_codec, by_cost = found["byUplink"], found["byCodec"], found["byCost"]
    assert by_uplink["titles"] == ["uplink", waiting]
    assert {"100 Mbit/s", "500 Mbit/s", "60 min"} <= set(by_uplink["labels"])
    assert len(by_uplink["legend"]) == 2 and by_uplink["legend"][0] == f"codec = {odd}"
    assert len(by_uplink["tooltips"]) == 4
    assert by_uplink["tooltips"][0].endswith(f"{waiting}: 20 min\nmedian of 3 runs, from 10 min to 60 min")
    assert by_codec["legend"] == ["uplink = 100 Mbit/s", "uplink = 500 Mbit/s"] and odd in by_codec["labels"]
    assert by_cost["titles"] == ["cost", waiting] and "cost: 5\n" in by_cost["tooltips"][1]
    assert found["headers"][-1] == waiting and "label" not in found["headers"]
    assert found["cells"][:3] == ["60 min", "20 min", "10 min"]
