// What every page has: its data, the terms, and small helpers.
// Users' text only ever goes into the page as text nodes.
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

const TERMS = new Map(Object.entries({
  GM: "global memory, which all cores share: the L2 cache, and the HBM behind it",
  L1: "a cube core's large buffer, where operands wait between GM and the cube",
  "L0A, L0B": "the small buffers of the cube's left and right operands",
  L0C: "the buffer in which the cube sums its products",
  UB: "the unified buffer, in which the vector unit works",
  fractal: "16 rows of 32 bytes: the piece of a matrix that the cube takes at once",
  flag: "a signal from one pipe to another, which is all that keeps them in order",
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
  latency: "a transfer's start and its steps take at least half of its time",
  links: "the links between the chips are used up",
  MFU: "the model's MACs, over what all cubes could do in that time",
  checked: "the share of the time in kinds of kernel that were measured on silicon, and our error on those",
  communication: "the time of transfers that no compute hides",
  idle: "the time in which a chip waits, as in a pipeline's bubble or for its host",
  route: "the way in which a convolution's gradient is computed",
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
const hundredths = value => number(value, 2);
const percent = (share, digits = share && share < 0.1 ? 1 : 0) => `${number(100 * share, digits)}%`;
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const rateText = rate => (rate < 100 ? `${+rate.toPrecision(3)}` : number(rate));
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
const append = (lists, key, item) => (lists.get(key) ?? lists.set(key, []).get(key)).push(item);
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const largest = (items, of) => items.reduce((best, item) => (of(item) > of(best) ? item : best), items[0]);

function scaled(value, step, units) {
  const power = Math.max(0, Math.min(Math.floor(Math.log(value) / Math.log(step)), units.length - 1));
  return `${+(value / step ** power).toPrecision(4)} ${units[power]}`;
}
const timeText = us => (us < 1000 ? `${number(us, 2)} µs` : scaled(us, 1000, ["µs", "ms", "s"]));
const sizeText = bytes => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB"]);
const energyText = joules => scaled(joules * 1e9, 1000, ["nJ", "µJ", "mJ", "J", "kJ", "MJ"]);

// 1, 2 or 5 times a power of ten, for at most so many ticks.
function tickStep(range, ticks) {
  const power = 10 ** Math.floor(Math.log10(range / ticks));
  return [1, 2, 5, 10].map(n => n * power).find(step => range / step <= ticks) ?? 10 * power;
}

function add(parent, tag, attributes = {}, text = "") {
  const inSvg = tag === "svg" || parent instanceof SVGElement;
  const element = inSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

// A long name is never cut. It breaks between its words.
function addName(parent, tag, attributes, name) {
  const element = add(parent, tag, attributes);
  name.split(/(?<=[./_])|(?<=,)(?=\D)|(?<=[a-z])(?=[A-Z])/).forEach((part, place) => element.append(...(place ? [document.createElement("wbr")] : []), part));
  return element;
}

const swatch = (parent, colour) => add(parent, "span", { class: "swatch", style: `background:${colour}` });

// Each entry is a name and its colour.
function drawLegend(box, entries) {
  const legend = add(box, "p", { class: "legend" });
  for (const [name, colour] of entries) swatch(add(legend, "span"), colour).after(name);
}

// Each figure is a value and its label.
function drawFigures(box, figures) {
  const row = add(box, "div", { class: "figures" });
  for (const [value, label] of figures) add(add(row, "div"), "b", {}, value).after(label);
}

function drawTerms(list, terms) {
  for (const term of terms) {
    add(list, "dt", {}, term);
    add(list, "dd", {}, TERMS.get(term));
  }
}

function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), letter => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream);
}

