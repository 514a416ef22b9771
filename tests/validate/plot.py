"""Plots each prediction's error against the measured time."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from validate.section import Point


def write_plot(points: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for limit, shade in ((20, "0.95"), (6, "0.87")):
        axes.axhspan(-limit, limit, color=shade, label=f"within {limit}%")
    axes.axhline(0, color="0.4", linewidth=0.8)
    for (name, series_points), marker in zip(points.items(), "osPD^v", strict=False):
        times_s, errors = [point.measured_s for point in series_points], [100 * point.error for point in series_points]
        axes.plot(times_s, errors, marker, label=name)
    axes.set(xscale="log", xlabel="measured time, s", ylabel="the simulator's error, %")
    axes.xaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside right upper", frameon=False)
    # A fixed salt and no date make the same data give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "apiary"}):
        figure.savefig(path, metadata={"Date": None})
