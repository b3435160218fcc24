// Where the time goes: rankings whose bars filter the kernels.
const MOST_BARS = 60;

function drawBreakdown(box) {
  for (const key of Object.keys(FILTERS)) {
    const isNamed = allKernels.some(kernel => kernel[key === "module" ? "layer" : key]);
    if (isNamed) drawPanel(add(box, "div", { id: `by-${key}` }), key);
  }
}

// The layer's module one level below `parent`.
function moduleBelow(layer, parent) {
  const from = parent ? parent.length + 1 : 1;
  const end = layer.slice(from).search(/[./]/);
  return end < 0 ? layer : layer.slice(0, from + end);
}

// Levels with a single module in them are passed over.
function moduleTotals(kernels, parent) {
  const totals = totalsBy(kernels, kernel => moduleBelow(kernel.layer, parent));
  const only = totals.length === 1 && totals[0][0];
  return only && only !== parent ? moduleTotals(kernels, only) : totals;
}

function drawPanel(box, key) {
  const chosen = get(key);
  const kernels = allKernels.filter(matcher(key === "module" ? "layer" : key));
  const totals = key === "module" ? moduleTotals(kernels, chosen) : totalsBy(kernels, kernel => kernel[key]);
  const heading = add(box, "h3", {}, `By ${FILTERS[key]} `);
  add(heading, "small", {}, number(totals.length));
  const list = add(box, "div", { class: "bars", "data-list": key, "data-shows": totals.length });
  if (key === "module" && chosen !== null) {
    const parent = chosen.replace(/[./]?[^./]*$/, "") || null;
    add(heading, "button", { "data-key": "up" }, "↑ up").onclick = () => change(filtering({ module: parent, layer: null }));
  }
  const longest = Math.max(...totals[0]?.[1] ?? []);
  for (const [name, times] of totals.filter(([own], place) => place < MOST_BARS || own === chosen)) {
    // The bar with the chosen module's own name stands for the kernels of no part of it.
    const sets = key === "module" && name === chosen ? "layer" : key;
    const isPressed = get(sets) === name;
    const bar = drawBar(list, key, name, times, longest);
    bar.setAttribute("aria-pressed", isPressed);
    bar.onclick = () => change(filtering({ [sets]: isPressed ? null : name }));
  }
  (list.querySelector("[aria-pressed=true]") ?? list.firstChild)?.setAttribute("tabindex", 0);
  if (totals.length > MOST_BARS) add(list, "p", { class: "hint" }, `and ${number(totals.length - MOST_BARS)} more; search for them`);
}

function drawBar(list, key, name, times, longest) {
  const about = [name, key === "bound" && TERMS.get(name), times.map(timeText).join(" → ")].filter(Boolean).join("\n");
  const bar = add(list, "button", { class: "bar", title: about, tabindex: -1, "data-key": `${key}=${name}` });
  addName(bar, "span", {}, name || "(none)");
  add(bar, "span", {}, runs.length > 1 ? times.map(us => number(us, us && us < 10 ? 1 : 0)).join(" → ") : percent(times[0] / runs[0].us));
  const colour = key === "work" ? colours.get(name) : report.times.compute;
  for (const us of times) add(bar, "i", { style: `width:${100 * us / longest}%;background:${colour}` });
  bar.onkeydown = event => {
    const next = { ArrowDown: bar.nextSibling, ArrowUp: bar.previousSibling }[event.key];
    if (next) event.preventDefault();
    next?.focus();
  };
  return bar;
}

function drawFilters(box) {
  const ranks = runs.filter(chosenTrack).map(run => [run.key("rank"), run.letter ? `${run.letter}'s rank` : "rank"]);
  for (const [key, label] of [...Object.entries(FILTERS), ...ranks].filter(([own]) => get(own) !== null)) {
    add(box, "button", { "data-key": `lift ${key}` }, `${label}: ${get(key) || "(none)"} ✕`).onclick = () => {
      byId("search").focus({ preventScroll: true });
      change(filtering({ [key]: null }));
    };
  }
}
