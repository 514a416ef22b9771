// Makes a Vega scale and axis for some values. An axis is described by {title, unit, logarithmic}, and may have `ticks`,
// or `names` for categories at 0, 1, ... Each function returns {scale, axis, place}, where `place` converts a value to
// the scale's domain.
const LOGARITHMIC_RATIO = 30;

const extentOf = (values) => values.reduce(([a, b], value) => [Math.min(a, value), Math.max(b, value)], [Infinity, -Infinity]);

function isFarApart(values) {
  const [least, most] = extentOf(values);
  return least > 0 && most / least >= LOGARITHMIC_RATIO;
}

// The format is a function of ours, so that no text of a user's is ever part of an expression of Vega's.
const labelFormats = [];
modules["vega-functions"].expressionFunction("labelOf", (format, value) => labelFormats[format](value));
const labelsBy = (format) => ({labels: {update: {text: {signal: `labelOf(${labelFormats.push(format) - 1}, datum.value)`}}}});

function categoryAxis({names}) {
  return {
    scale: {type: "point", domain: names.map((_, i) => i), padding: 0.5},
    axis: {encode: labelsBy((i) => names[i])},
    place: (value) => value,
  };
}

function logarithmicAxis({unit, ticks}, values) {
  const [least, most] = extentOf(values);
  const steps = most / least > 300 ? [1] : most / least > 4 ? [1, 2, 5] : [1, 1.2, 1.5, 2, 3, 4, 5, 6, 8];
  const round = [];
  for (let power = Math.floor(Math.log10(least)); power <= Math.ceil(Math.log10(most)); power++)
    round.push(...steps.map((step) => Number(`${step}e${power}`)));
  const domain = [round.filter((tick) => tick <= least).pop() ?? least, round.find((tick) => tick >= most) ?? most];
  // Round numbers of seconds are no round numbers of minutes.
  const format = (value) => (unit === "s" && value >= 1 ? `${formatNumber(value, 4)} s` : formatQuantity(value, unit));
  return {
    scale: {type: "log", domain: ticks ? [least, most] : domain, padding: ticks ? 16 : 0},
    axis: {values: ticks ?? round, encode: labelsBy(format)},
    place: (value) => value,
  };
}

// The domain is in the unit of the labels, so that Vega's ticks are round numbers of minutes or megabytes.
function linearAxis({unit, ticks}, values) {
  const [least, most] = extentOf([0, ...values]);
  const {factor, suffix} = scaleFor(Math.max(most, -least), unit);
  const place = (value) => value / factor;
  const domain = ticks ? extentOf(ticks) : [least, most > least ? most : 1];
  return {
    scale: {type: "linear", domain: domain.map(place), zero: false, nice: !ticks && 5, padding: ticks ? 16 : 0},
    axis: {
      values: ticks?.map(place),
      tickCount: ticks?.length ?? 5,
      tickMinStep: unit === "count" && factor === 1 ? 1 : undefined,
      encode: labelsBy((value) => formatNumber(value, 6) + suffix),
    },
    place,
  };
}

// `name` is "x" or "y". With `exactly`, the axis is logarithmic even if its values are close together.
function makeAxis(name, described, values) {
  const isLogarithmic = described.logarithmic && (described.exactly ? extentOf(values)[0] > 0 : isFarApart(values));
  const made = (described.names ? categoryAxis : isLogarithmic ? logarithmicAxis : linearAxis)(described, values);
  const title = described.title + (isLogarithmic && !described.names ? " (logarithmic)" : "");
  Object.assign(made.scale, {name, range: name === "x" ? "width" : "height"});
  Object.assign(made.axis, {scale: name, orient: name === "x" ? "bottom" : "left", title});
  return made;
}
