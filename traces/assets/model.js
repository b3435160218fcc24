// The data, and the one selection and the filters that all views of the report share.
const { runs } = data;
const PIPES = Object.keys(data.pipes);
const colours = new Map(data.colours);

runs.forEach((run, side) => {
  run.letter = runs.length > 1 ? "AB"[side] : "";
  run.kernels = run.kernels.map(([layer, phase, number, memory, start, count], index) => {
    const kind = run.kinds[number];
    const { name, bound, cycles } = kind;
    return { run, index, layer, phase, kind, name, bound, start, cycles, count, memory, us: count * cycles / run.mhz };
  });
  run.us = run.cycles / run.mhz;
});
const allKernels = runs.flatMap(run => run.kernels);

// The 950 runs a 2-D convolution on its 3-D kernels, so a comparison takes the two as one kind of work.
for (const kernel of allKernels) {
  const twins = ["Conv2D", "Conv3D"].map(name => kernel.name.replace(/Conv[23]D/, name));
  const joined = runs.length > 1 && twins.every(name => colours.has(name));
  kernel.work = joined ? kernel.name.replace(/Conv[23]D/, "Conv2D/3D") : kernel.name;
  colours.set(kernel.work, colours.get(kernel.name));
}

// Each kind of kernel gains its explanation and its instructions.
async function loadDetails() {
  (await unpacked(data.details).json()).forEach(({ kinds, texts }, side) => {
    runs[side].texts = texts;
    kinds.forEach((details, number) => Object.assign(runs[side].kinds[number], details));
  });
}

const state = { selected: null, note: "", filters: new Map(), search: "" };
const listeners = { filter: [], select: [] };
const on = (event, listener) => listeners[event].push(listener);

// `source` is the view in which it was chosen; `note` says what was under the pointer.
function select(kernel, source, note = "") {
  Object.assign(state, { selected: kernel, note });
  listeners.select.forEach(listener => listener(kernel, source));
}

// An undefined value lifts the filter.
function setFilters(changes) {
  for (const [key, value] of Object.entries(changes)) {
    if (value === undefined) state.filters.delete(key);
    else state.filters.set(key, value);
  }
  listeners.filter.forEach(listener => listener());
}

const inModule = (layer, module) => layer === module || layer.startsWith(`${module}.`) || layer.startsWith(`${module}/`);

function matches(kernel, except) {
  for (const [key, value] of state.filters) {
    if (key === except) continue;
    if (key === "module" ? !inModule(kernel.layer, value) : kernel[key] !== value) return false;
  }
  return !state.search || `${kernel.layer} ${kernel.name}`.toLowerCase().includes(state.search);
}

// The kernels of another run that do the same work: the same kernel if it has it, else its layer's.
function counterparts(kernel, run) {
  const inLayer = other => other.layer === kernel.layer && other.phase === kernel.phase;
  const alike = other => inLayer(other) && other.work === kernel.work;
  const [own, theirs] = [kernel.run, run].map(({ kernels }) => kernels.filter(alike));
  return own.length === theirs.length ? [theirs[own.indexOf(kernel)]] : run.kernels.filter(inLayer);
}

const title = kernel => [kernel.run.letter, kernel.layer, kernel.name].filter(Boolean).join(": ");

// Empties a box and fills it again. The keyboard stays on the element with the same `data-key`, or
// else goes to the first bar of the same panel.
function redraw(box, fill) {
  const focused = box.contains(document.activeElement) ? document.activeElement : null;
  const panel = focused?.closest("[id]").id;
  box.replaceChildren();
  fill(box);
  if (!focused?.dataset.key) return;
  const same = [...box.querySelectorAll("[data-key]")].find(e => e.dataset.key === focused.dataset.key);
  (same ?? byId(panel)?.querySelector(".bar"))?.focus({ preventScroll: true });
}

function tip(event, text) {
  const tooltip = byId("tooltip");
  tooltip.textContent = text;
  tooltip.hidden = !text || event.pointerType === "touch";
  tooltip.style.left = "0";
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20))}px`;
  tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 4)}px`;
}
