// Describes plots to Vega, which draws them as SVG. The colours are the style sheet's, so they follow the dark mode.
Object.assign(modules["vega-dataflow"].transforms,
  modules["vega-transforms"], modules["vega-view-transforms"], modules["vega-encode"]);

const COLOURS = [0, 1, 2, 3, 4, 5, 6, 7].map((i) => `var(--c${i})`);
const SHAPES = ["circle", "square", "triangle-up", "diamond", "cross"];
const THEME = {
  style: {
    "guide-label": {font: "system-ui, sans-serif", fontSize: 12, fill: "var(--faint)"},
    "guide-title": {font: "system-ui, sans-serif", fontSize: 12, fontWeight: "normal", fill: "var(--ink)"},
  },
  axis: {grid: true, gridColor: "var(--rule)", domain: false, ticks: false, labelPadding: 6, titlePadding: 8,
    labelOverlap: "greedy", labelSeparation: 4, labelLimit: 140},
  legend: {orient: "bottom", offset: 10, labelColor: "var(--ink)", symbolStrokeWidth: 0},
};

const views = new Map();
const scaled = (scale, field) => ({scale, field});

function render(holder, x, y, parts) {
  const specification = {
    width: holder.clientWidth - 10, height: 240, padding: 5, autosize: {type: "fit-x"}, ...parts,
    scales: [x.scale, y.scale, ...parts.scales], axes: [x.axis, y.axis],
  };
  views.get(holder)?.finalize();
  const view = new modules["vega-view"].View(modules["vega-parser"].parse(specification, THEME),
    {renderer: "svg", container: holder, hover: true});
  views.set(holder, view);
  view.runAsync();
}

// A curve is {name, points}, and a point is {x, y} with an optional `note`, and `low` and `high` for a bar of its range.
function plotCurves(holder, {x: xAxis, y: yAxis, curves, hasLines, hasMarks, hasDiagonal}) {
  const points = curves.flatMap((curve, number) => curve.points.map((point) => ({...point, curve: number})));
  const [xs, ys] = [points.map((point) => point.x), points.flatMap(({y, low, high}) => [low ?? y, high ?? y])];
  const both = [...xs, ...ys];
  const [x, y] = [makeAxis("x", xAxis, hasDiagonal ? both : xs), makeAxis("y", yAxis, hasDiagonal ? both : ys)];
  const describe = (axis, value) => `${axis.title}: ${axis.names?.[value] ?? formatQuantity(value, axis.unit)}`;
  const values = points.map((point) => ({
    curve: point.curve, x: x.place(point.x), y: y.place(point.y),
    low: y.place(point.low ?? point.y), high: y.place(point.high ?? point.y),
    isShown: hasMarks || curves[point.curve].points.length === 1,
    tooltip: [curves[point.curve].name, describe(xAxis, point.x), describe(yAxis, point.y), point.note ?? ""].join("\n").trim(),
  }));
  const numbers = curves.map((_, i) => i);
  const colour = scaled("colour", "curve"), place = {x: scaled("x", "x"), y: scaled("y", "y")};
  const mark = (type, data, update) => ({type, from: {data}, encode: {update}});
  const diagonal = {type: "rule", encode: {update: {x: {value: 0}, y: {signal: "height"}, x2: {signal: "width"},
    y2: {value: 0}, stroke: {value: "var(--faint)"}, strokeDash: {value: [4, 4]}}}};
  const lines = {type: "group", from: {facet: {name: "curve", data: "points", groupby: "curve"}},
    marks: [mark("line", "curve", {...place, stroke: colour, strokeWidth: {value: 1.8}, strokeJoin: {value: "round"}})]};
  const ranges = mark("rule", "points", {x: place.x, y: scaled("y", "low"), y2: scaled("y", "high"), stroke: colour});
  // A point that is not shown still has its tooltip.
  const marks = mark("symbol", "points", {...place, fill: colour, shape: scaled("shape", "curve"), size: {value: 55},
    opacity: {signal: "datum.isShown ? 1 : 0"}, tooltip: {field: "tooltip"}});
  render(holder, x, y, {
    data: [{name: "points", values}],
    scales: [
      {name: "colour", type: "ordinal", domain: numbers, range: COLOURS},
      {name: "shape", type: "ordinal", domain: numbers,
        range: numbers.map((i) => SHAPES[Math.floor(i / COLOURS.length) % SHAPES.length])},
    ],
    legends: [{fill: "colour", shape: "shape", direction: "vertical", symbolLimit: COLOURS.length * SHAPES.length,
      labelLimit: holder.clientWidth - 110, encode: labelsBy((i) => curves[i].name)}],
    marks: [hasDiagonal && diagonal, hasLines && lines, hasMarks && ranges, marks].filter(Boolean),
  });
}

// A bar is [peer, start, end, activity]. An activity has the same colour in every plot.
function plotTimeline(holder, {x: xAxis, activities, bars}) {
  const names = activities.split("|");
  const colourOf = (activity) => (names[activity] === "failed" ? "var(--bad)" : COLOURS[activity - 1]);
  const distinct = (column) => [...new Set(bars.map((bar) => bar[column]))].sort((a, b) => a - b);
  const x = makeAxis("x", xAxis, bars.map((bar) => bar[2]));
  const y = {
    scale: {name: "y", type: "band", domain: distinct(0), range: "height", paddingInner: 0.2},
    axis: {scale: "y", orient: "left", title: "peer", grid: false, labelOverlap: "parity", labelSeparation: 1},
  };
  const values = bars.map(([peer, start, end, activity]) => ({
    peer, activity, start: x.place(start), end: x.place(end),
    tooltip: `peer ${peer}: ${names[activity]} for ${formatQuantity(end - start, "s")}, from ${formatQuantity(start, "s")}`,
  }));
  render(holder, x, y, {
    data: [{name: "bars", values}],
    scales: [{name: "colour", type: "ordinal", domain: distinct(3), range: distinct(3).map(colourOf)}],
    legends: [{fill: "colour", direction: "horizontal", columns: holder.clientWidth < 420 ? 2 : 4, symbolType: "square",
      encode: labelsBy((activity) => names[activity])}],
    marks: [{type: "rect", from: {data: "bars"}, encode: {update: {
      x: scaled("x", "start"), x2: scaled("x", "end"), y: scaled("y", "peer"), height: {scale: "y", band: 1},
      fill: scaled("colour", "activity"), tooltip: {field: "tooltip"}}}}],
  });
}
