// Connects Vega's modules, which follow in the page. Each calls `define`, as for an AMD loader.
const modules = {};

function define(needs, build) {
  const exports = {};
  // Debian's file of vega-selections is named without the s.
  build(...needs.map((name) => (name === "exports" ? exports : modules[name.replace("selections", "selection")])));
  modules[document.currentScript.dataset.module] = exports;
}
define.amd = {};
