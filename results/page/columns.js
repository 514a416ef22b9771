// The parameters and metrics of the report's runs, and helpers for the controls that choose among them. Users' text
// reaches the page only as text nodes, and names are keys of Maps, where "__proto__" is a name like any other.
const dataOf = (holder) => JSON.parse(holder.querySelector("script").textContent);
const mapOf = (object) => new Map(Object.entries(object));

const columns = dataOf(document.getElementById("columns"));
const runs = new Map(columns.runs.map((run) => [run.id, {params: mapOf(run.params), metrics: mapOf(run.metrics)}]));
const units = mapOf(columns.units);
const unitOf = (name) => units.get(name) ?? "";

// `part` is "params" or "metrics".
function namesIn(someRuns, part) {
  return [...new Set(someRuns.flatMap((run) => [...run[part].keys()]))].sort();
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function checkbox(text, checked, onChange) {
  const input = element("input", {type: "checkbox", checked, onchange: () => onChange(input.checked)});
  return element("label", {}, input, " ", text);
}
