// Formats numbers in the units that the database names.
const withPrefixes = (name) => ["", "k", "M", "G", "T", "P"].map((prefix, i) => [1000 ** i, ` ${prefix}${name}`]);
const PLAIN_SCALES = [[1, ""], [1e6, " M"], [1e9, " G"], [1e12, " T"]];

// A scale is [factor, suffix, the least value that it is used for]; the last is the factor unless it is given.
const SCALES = new Map([
  ["s", [[1e-9, " ns"], [1e-6, " µs"], [1e-3, " ms"], [1, " s"], [60, " min", 300], [3600, " h", 18000]]],
  ["bytes", withPrefixes("B")],
  ["bit/s", withPrefixes("bit/s")],
  ["FLOP/s", withPrefixes("FLOP/s")],
  ["fraction", [[0.01, "%"]]],
  ["1/s", [[1, "/s"]]],
  ["count", PLAIN_SCALES],
  ["money", PLAIN_SCALES],
  ["", PLAIN_SCALES],
]);

function scaleFor(value, unit) {
  const scales = SCALES.get(unit) ?? [[1, ` ${unit}`]];
  const size = Math.abs(value) || 1;
  const [factor, suffix] = scales.filter(([factor, , least]) => size >= (least ?? factor)).pop() ?? scales[0];
  return {factor, suffix};
}

function formatNumber(value, digits) {
  if (value !== 0 && Math.abs(value) < 1e-4) return Number(value.toPrecision(digits)).toExponential();
  return value.toLocaleString("en", Math.abs(value) >= 10 ** digits ? {maximumFractionDigits: 0} : {maximumSignificantDigits: digits});
}

function formatQuantity(value, unit, digits = 4) {
  if (typeof value !== "number") return String(value ?? "");
  const {factor, suffix} = scaleFor(value, unit);
  // 99.996% must not be rounded to 100%.
  return formatNumber(value / factor, unit === "fraction" && value > 0.9999 ? 8 : digits) + suffix;
}
