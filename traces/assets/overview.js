// The first screen: what ran, its totals, and bars that filter the kernels.
const PANELS = { phase: "phase", work: "kind of kernel", bound: "bound", module: "module" };
const MOST_BARS = 60;
const BARS_IN_VIEW = 7;

function drawSummary(box, run) {
  const [first] = runs;
  const seconds = run.us / 1e6 || 1;
  const joules = own => own.joules;
  const relative = of => (run !== first && of(first) ? `, ${number(of(run) / of(first), 2)} × A's` : "");
  add(box, "h1", {}, `${run.letter && `${run.letter}: `}${run.what} on ${run.chips > 1 ? `${number(run.chips)} × ` : ""}${run.chip}`);
  if (run.chips > 1) add(box, "p", { class: "hint" }, `The kernels below are those of the busiest chip, rank ${run.rank}.`);
  if (run.inputs && (run === first || run.inputs !== first.inputs)) add(box, "p", { class: "hint" }, run.inputs);
  const figures = add(box, "div", { class: "figures" });
  for (const [value, label] of [
    [timeText(run.us), `time${relative(own => own.us)}`],
    [energyText(joules(run)), `energy, at ${number(joules(run) / seconds)} W${relative(joules)}`],
    [sizeText(run.peakMemory), `peak memory, of ${sizeText(run.hbm)}`],
    [number(run.count), "kernels"],
    [percent(run.mfu), "of the cube's peak"],
    [percent(sum(run.kernels, k => k.count * k.kind.hbm) / seconds / run.bandwidth), "of HBM's bandwidth"],
  ]) add(add(figures, "div"), "b", {}, value).after(label);
  const skipped = run.skipped.map(([name, count]) => `${name} ×${count}`).join(", ");
  if (skipped) add(box, "p", { class: "hint" }, `Not simulated: ${skipped}`);
}

// The layer's module one level below `parent`.
function moduleBelow(layer, parent) {
  const from = parent ? parent.length + 1 : 1;
  const end = layer.slice(from).search(/[./]/);
  return end < 0 ? layer : layer.slice(0, from + end);
}

function totalsBy(kernels, nameOf) {
  const totals = new Map();
  for (const kernel of kernels) {
    const name = nameOf(kernel);
    if (!totals.has(name)) totals.set(name, runs.map(() => 0));
    totals.get(name)[runs.indexOf(kernel.run)] += kernel.us;
  }
  return [...totals].sort(([, a], [, b]) => Math.max(...b) - Math.max(...a));
}

// Levels with a single module in them are passed over.
function moduleTotals(kernels, parent) {
  const totals = totalsBy(kernels, kernel => moduleBelow(kernel.layer, parent));
  const only = totals.length === 1 && totals[0][0];
  return only && only !== parent ? moduleTotals(kernels, only) : totals;
}

function drawPanel(box, key) {
  const chosen = state.filters.get(key);
  const kernels = allKernels.filter(kernel => matches(kernel, key === "module" ? "" : key));
  const totals = key === "module" ? moduleTotals(kernels, chosen) : totalsBy(kernels, kernel => kernel[key]);
  const longest = Math.max(...totals[0]?.[1] ?? []);
  const heading = add(box, "h3", {}, `By ${PANELS[key]} `);
  if (key === "module" && chosen) {
    const parent = chosen.replace(/[./]?[^./]*$/, "") || undefined;
    add(heading, "button", { "data-key": "up" }, "↑ up").onclick = () => setFilters({ module: parent });
  }
  const list = add(box, "div", { class: "bars" });
  for (const [name, times] of totals.slice(0, MOST_BARS)) {
    const about = [name, TERMS.get(name), times.map(timeText).join(" → ")].filter(Boolean).join("\n");
    const bar = add(list, "button", { class: "bar", title: about, "aria-pressed": name === chosen, "data-key": key + name });
    add(bar, "span", {}, (name.length > 24 && key === "module" ? `…${name.slice(-23)}` : name) || "(none)");
    add(bar, "span", {}, runs.length > 1 ? times.map(us => number(us)).join(" → ") : percent(times[0] / runs[0].us));
    const colour = key === "work" ? colours.get(name) : "#7fa8d1";
    for (const us of times) add(bar, "i", { style: `width:${100 * us / longest}%;background:${colour}` });
    bar.tabIndex = bar.previousSibling && name !== chosen ? -1 : 0;
    bar.onkeydown = event => {
      const next = { ArrowDown: bar.nextSibling, ArrowUp: bar.previousSibling }[event.key];
      if (next) event.preventDefault();
      next?.focus();
    };
    bar.onclick = () => setFilters({ [key]: name === chosen ? undefined : name });
  }
  if (totals.length > MOST_BARS) add(list, "p", { class: "hint" }, `and ${number(totals.length - MOST_BARS)} more`);
  const notes = [totals.length > BARS_IN_VIEW && `${totals.length}, scroll`, runs.length > 1 && "A → B, µs"];
  add(heading, "small", {}, ` ${notes.filter(Boolean).join("; ")}`);
}

function drawBreakdown(box) {
  for (const key of Object.keys(PANELS)) {
    const named = allKernels.some(kernel => kernel[key === "module" ? "layer" : key]);
    if (named) drawPanel(add(box, "div", { id: `by-${key}` }), key);
  }
}

function drawFilters(box) {
  for (const [key, value] of state.filters) {
    const text = `${PANELS[key] ?? key}: ${value || "(none)"} ✕`;
    add(box, "button", {}, text).onclick = () => setFilters({ [key]: undefined });
  }
}
