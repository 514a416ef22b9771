// Plots a sweep by the columns that the reader chooses. A point is the median of one setting's repeats. One swept key
// varies along each curve, and each combination of the other keys' values is a curve of its own.
const TICKS_MAX = 12;

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) (groups.get(keyOf(item)) ?? groups.set(keyOf(item), []).get(keyOf(item))).push(item);
  return groups;
}

// Returns the median, least and most of the runs that have the metric, or null if none has.
function summarize(repeats, metric) {
  const values = repeats.map((run) => run.metrics.get(metric)).filter(Number.isFinite).sort((a, b) => a - b);
  const count = values.length;
  return count ? {median: (values[(count - 1) >> 1] + values[count >> 1]) / 2, low: values[0], high: values[count - 1], count} : null;
}

// It has more digits than a metric, so that settings that differ also look different.
const describeSetting = (run, key) =>
  key === "seed" ? String(run.settings.get(key)) : formatQuantity(run.settings.get(key) ?? "not recorded", unitOf(key), 12);

// Returns the axis of a swept key, with `of`, a run's place on it. A key that also takes words, such as "auto", is
// stored as text even if all of its values here are numbers.
function keyAxis(sweptRuns, key) {
  const numberOf = (run) => (/^[-+.\de]+$/i.test(run.settings.get(key)) ? Number(run.settings.get(key)) : NaN);
  const ticks = [...new Set(sweptRuns.map(numberOf))].sort((a, b) => a - b);
  if (ticks.length > 1 && ticks.every(Number.isFinite))
    return {title: key, unit: unitOf(key), logarithmic: true, ticks: ticks.length <= TICKS_MAX ? ticks : undefined, of: numberOf};
  const names = [...new Set(sweptRuns.map((run) => describeSetting(run, key)))];
  return {title: key, names, of: (run) => names.indexOf(describeSetting(run, key))};
}

// `choice` has the `metric`, whether it is `logarithmic`, and for the x axis a `key` or else an `xMetric`.
function sweepPlot(sweptRuns, keys, choice) {
  const key = choice.key ?? keys[0];
  const along = keyAxis(sweptRuns, key);
  const nameOf = (run) => keys.filter((other) => other !== key).map((other) => `${other} = ${describeSetting(run, other)}`).join(", ");
  const pointOf = ([place, repeats]) => {
    const y = summarize(repeats, choice.metric);
    const x = choice.key ? place : summarize(repeats, choice.xMetric)?.median;
    if (!y || x === undefined) return [];
    const format = (value) => formatQuantity(value, unitOf(choice.metric));
    const notes = [
      !choice.key && `${key} = ${describeSetting(repeats[0], key)}`,
      y.count > 1 ? `median of ${y.count} runs, from ${format(y.low)} to ${format(y.high)}` : `run ${repeats[0].id}`,
    ];
    return [{x, y: y.median, low: y.low, high: y.high, note: notes.filter(Boolean).join("\n")}];
  };
  const curves = [...groupBy(sweptRuns, nameOf)].map(([name, members]) => ({
    name: name || "median of the repeats, with their range",
    points: [...groupBy(members, along.of)].sort(([a], [b]) => a - b).flatMap(pointOf),
  }));
  return {
    x: choice.key ? along : {title: choice.xMetric, unit: unitOf(choice.xMetric), logarithmic: true},
    y: {title: choice.metric, unit: unitOf(choice.metric), logarithmic: choice.logarithmic, exactly: true},
    curves, hasLines: true, hasMarks: true,
  };
}

function plotSweep(holder, {name, metric, keys, runs: members}) {
  const sweptRuns = members.map(({id, settings}) => ({id, settings: mapOf(settings), ...runs.get(id)}));
  const metrics = namesIn(sweptRuns, "metrics");
  const options = (names) => names.map((text) => element("option", {value: text}, text));
  const y = element("select", {}, ...options(metrics));
  const x = element("select", {},
    element("optgroup", {label: "Swept"}, ...options(keys)), element("optgroup", {label: "Metrics"}, ...options(metrics)));
  y.value = metric;
  let logarithmic = isFarApart(sweptRuns.map((run) => run.metrics.get(metric)).filter(Number.isFinite));
  const draw = () => {
    const across = x.selectedIndex < keys.length ? {key: x.value} : {xMetric: x.value};
    holder.parentNode.querySelector("figcaption").textContent = `${name}: ${y.value} by ${x.value}`;
    plotCurves(holder, sweepPlot(sweptRuns, keys, {metric: y.value, logarithmic, ...across}));
  };
  x.onchange = y.onchange = draw;
  holder.before(element("div", {className: "controls"}, element("label", {}, "Show ", y), element("label", {}, "by ", x),
    checkbox("logarithmic", logarithmic, (checked) => ((logarithmic = checked), draw()))));
  draw();
}
