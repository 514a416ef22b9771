// Sorts the table of runs, and lets the reader choose its columns.
const table = document.querySelector("table");

// A cell sorts by its data-value where it has one, and else by its text.
function sortBy(header) {
  const ascending = header.ariaSort !== "ascending";
  const order = (first, second) => {
    const [a, b] = [first.cells[header.cellIndex], second.cells[header.cellIndex]];
    return a.dataset.value && b.dataset.value ? a.dataset.value - b.dataset.value
      : a.textContent.localeCompare(b.textContent, "en", {numeric: true});
  };
  for (const other of header.parentNode.cells) other.ariaSort = null;
  header.ariaSort = ascending ? "ascending" : "descending";
  table.tBodies[0].append(...[...table.tBodies[0].rows].sort((a, b) => (ascending ? order(a, b) : order(b, a))));
}

// Returns the new column's header.
function addColumn(part, name) {
  for (const row of table.tBodies[0].rows) {
    const value = runs.get(Number(row.dataset.run))[part].get(name);
    const cell = row.appendChild(element("td", {}, formatQuantity(value, unitOf(name))));
    if (typeof value === "number") cell.dataset.value = value;
  }
  return table.rows[0].appendChild(element("th", {}, element("button", {}, name)));
}

function showColumn(header, shown) {
  for (const row of table.rows) row.cells[header.cellIndex].hidden = !shown;
}

function choiceOfColumns() {
  const group = (title, boxes) => element("fieldset", {}, element("legend", {}, title), ...boxes);
  const fixed = [...table.rows[0].cells].map((header) =>
    checkbox(header.textContent, true, (shown) => showColumn(header, shown)));
  const optional = (part) => namesIn([...runs.values()], part).map((name) => {
    let header;
    return checkbox(name, false, (shown) => showColumn((header ??= addColumn(part, name)), shown));
  });
  return element("details", {}, element("summary", {}, "Choose the table's columns"),
    group("Run", fixed), group("Parameters", optional("params")), group("Metrics", optional("metrics")));
}

table.tHead.addEventListener("click", (event) => event.target.closest("th") && sortBy(event.target.closest("th")));
document.getElementById("columns").append(choiceOfColumns());
