// The data, the one selection and the filters that all views share, and small helpers.
// Users' text only ever goes into the page as text nodes.
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { runs } = data;
const PIPES = Object.keys(data.pipes);
const colours = new Map(data.colours);

runs.forEach((run, side) => {
  run.letter = runs.length > 1 ? "AB"[side] : "";
  run.cycles = 0;
  run.kernels = run.kernels.map(([layer, phase, number, memory], index) => {
    const kind = run.kinds[number];
    const { name, bound, cycles } = kind;
    const start = run.cycles;
    run.cycles += cycles;
    return { run, index, layer, phase, kind, name, bound, start, cycles, memory, us: cycles / run.mhz };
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
  const bytes = Uint8Array.from(atob(data.details), letter => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  (await new Response(stream).json()).forEach(({ kinds, texts }, side) => {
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

const TERMS = new Map(Object.entries({
  scalar: "sets a kernel up, and issues each instruction to the other pipes",
  mte2: "loads from global memory (GM: L2, then HBM) into L1 or UB",
  mte1: "loads from L1 into L0A and L0B, the cube's operand buffers",
  cube: "multiplies matrices, and sums them in L0C",
  fixpipe: "stores the cube's results from L0C",
  vector: "does element-wise work and reductions in UB, the vector unit's buffer",
  mte3: "stores from UB to global memory",
  launch: "starting the kernel takes at least half of its time",
  HBM: "the off-chip memory's bandwidth is used up",
  "uneven cores": "some cores have much more work than others",
  "gm>ub": "loads from global memory into the vector unit's buffer (mte2)",
  "gm>l1": "loads from global memory into L1, for the cube (mte2)",
  "l1>l0a": "loads of the cube's left operand from L1 (mte1)",
  "l1>l0b": "loads of the cube's right operand from L1 (mte1)",
  "l1>bias": "loads of the bias from L1 (mte1)",
  "l0c>gm": "stores of the cube's results to global memory (fixpipe)",
  "l0c>ub": "moves of the cube's results to the vector unit's buffer",
  "l0c>l1": "moves of the cube's results back to L1 (fixpipe)",
  "ub>gm": "stores from the vector unit's buffer to global memory (mte3)",
  "ub>l1": "moves from the vector unit's buffer to L1 (mte3)",
  bound: "what limits a kernel: its launch, HBM, uneven cores, or its busiest pipe or path",
  "L2 hits": "the share of the bytes read that did not come from HBM",
  padding: "the share of the cube's work that went to padding and inserted zeros",
  "nd2nz, dn2nz": "load a row-major or a column-major matrix into L1, as fractals",
  "load2d, load3d": "load a matrix, or an image's windows, from L1 for the cube",
  mmad: "one multiply-accumulate of two tiles on the cube",
  TransData: "converts between a plain layout and the cube's fractal one",
}));

const formats = [0, 1, 2].map(digits => new Intl.NumberFormat("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits }));
const number = (value, digits = 0) => formats[digits].format(value);
const percent = share => `${number(100 * share, share && share < 0.1 ? 1 : 0)}%`;
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const largest = (items, of) => items.reduce((best, item) => (of(item) > of(best) ? item : best), items[0]);
const title = kernel => [kernel.run.letter, kernel.layer, kernel.name].filter(Boolean).join(": ");

function scaled(value, step, units) {
  const power = Math.max(0, Math.min(Math.floor(Math.log(value) / Math.log(step)), units.length - 1));
  return `${+(value / step ** power).toPrecision(4)} ${units[power]}`;
}
const timeText = us => (us < 1000 ? `${number(us, 2)} µs` : scaled(us, 1000, ["µs", "ms", "s"]));
const sizeText = bytes => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB"]);
const energyText = joules => scaled(joules * 1e9, 1000, ["nJ", "µJ", "mJ", "J"]);

function add(parent, tag, attributes = {}, text = "") {
  const inSvg = tag === "svg" || parent instanceof SVGElement;
  const element = inSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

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
