// Draws each <figure> from the data that results/charts.c has put into it.
const pointsOf = (lists) => lists.map(([x, y, note]) => ({x, y, note}));

const PLOTTERS = {
  sweep: plotSweep,
  timeline: plotTimeline,
  curves: (holder, {x, y, curves}) =>
    plotCurves(holder, {x, y, hasLines: true, curves: curves.map(({name, points}) => ({name, points: pointsOf(points)}))}),
  agreement: (holder, {x, y, scenarios}) =>
    plotCurves(holder, {x, y, hasMarks: true, hasDiagonal: true,
      curves: Object.entries(scenarios).map(([name, points]) => ({name, points: pointsOf(points)}))}),
};

for (const figure of document.querySelectorAll("figure")) {
  const data = dataOf(figure);
  const holder = figure.appendChild(element("div", {}));
  try {
    PLOTTERS[data.kind](holder, data);
  } catch (error) {
    holder.append(element("p", {className: "bad"}, `This chart cannot be drawn: ${error.message}`));
  }
}
