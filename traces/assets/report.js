// Builds the page. Users' text only ever goes in as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = id => document.getElementById(id);
const micros = result => result.cycles / result.mhz;
const total = Math.max(...data.results.map(micros), 1e-3);
const view = { from: 0, span: total };
const timelines = [];
const number = (value, digits = 0) => value.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const percent = share => (share ? `${number(100 * share)}%` : "");

function add(parent, tag, attributes = {}, text = "") {
  const inSvg = tag === "svg" || parent instanceof SVGElement;
  const element = inSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function section(id, result, index) {
  const box = add(byId(id), "div");
  if (id === "summaries" || data.results.length > 1) add(box, "h3", {}, (data.results.length > 1 ? "AB"[index] + ": " : "") + result.chip);
  return box;
}

function show(from, span) {
  view.span = Math.min(Math.max(span, 0.005), total);
  view.from = Math.min(Math.max(from, 0), total - view.span);
  byId("range").textContent = `${number(view.from, 2)} to ${number(view.from + view.span, 2)} µs`;
  timelines.forEach(timeline => timeline.draw());
}

function zoom(factor, around = view.from + view.span / 2) {
  factor = Math.max(factor, 0.005 / view.span);
  show(around - (around - view.from) * factor, view.span * factor);
}

function tip(event, text) {
  const tooltip = byId("tooltip");
  tooltip.textContent = text;
  tooltip.hidden = !text;
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - 490))}px`;
  tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 4)}px`;
}

function summary(box, result, index) {
  const sum = key => result.kernels.reduce((all, kernel) => all + kernel[key], 0), seconds = micros(result) / 1e6 || 1;
  const figures = [
    ["time", `${number(micros(result), 2)} µs`], ["cycles", number(result.cycles)], ["kernels", number(result.kernels.length)],
    ["of the 16-bit cube peak", percent(sum("macs") / seconds / result.peak_macs) || "0%"],
    ["of the HBM bandwidth", percent(sum("hbm_bytes") / seconds / result.bandwidth) || "0%"],
  ];
  if (index) figures.push(["of A's time", percent(micros(result) / micros(data.results[0]))]);
  const row = add(box, "div", { class: "figures" });
  for (const [label, value] of figures) add(add(row, "div"), "b", {}, value).after(label);
  if (result.skipped.length) {
    add(box, "p", { class: "hint" }, "Not simulated: " + result.skipped.map(([name, count]) => `${name} ×${count}`).join(", "));
  }
}

function timeline(box, result) {
  const canvas = add(box, "canvas"), line = new Timeline(canvas, result, data, view);
  let grabbed = null;
  timelines.push(line);
  canvas.addEventListener("wheel", event => {
    event.preventDefault();
    zoom(Math.exp(event.deltaY * (event.deltaMode ? 0.06 : 0.002)), line.time(event.offsetX));
  }, { passive: false });
  canvas.onpointerdown = event => { grabbed = line.time(event.offsetX); canvas.setPointerCapture(event.pointerId); };
  canvas.onpointerup = canvas.onpointercancel = () => { grabbed = null; };
  canvas.onpointerleave = event => tip(event, "");
  canvas.onpointermove = event => {
    if (grabbed !== null) show(view.from + grabbed - line.time(event.offsetX), view.span);
    tip(event, line.describe(event.offsetX, event.offsetY));
  };
}

function table(box, result) {
  const grid = add(add(box, "div", { class: "scroll" }), "table"), why = add(box, "pre");
  const head = add(add(grid, "thead"), "tr"), body = add(grid, "tbody");
  for (const name of ["layer", "kernel", "cores", "µs", "cube", "vector", "MTE2", "L2 hits", "padding", "bound"]) add(head, "th", {}, name);
  for (const k of result.kernels) {
    const row = add(body, "tr"), busy = ["cube", "vector", "mte2"].map(pipe => k.busy[pipe] / k.cycles);
    const shares = [...busy, k.l2_hit_rate, k.padding_share].map(percent);
    for (const cell of [k.layer, k.name, k.cores, number(k.time_us, 2), ...shares, k.bound]) add(row, "td", {}, cell);
    row.onclick = () => {
      why.textContent = `${kernelTitle(k)}: bound by ${k.bound}\n${result.details[k.detail].why}`;
      show(k.start / result.mhz, k.time_us);
    };
  }
}

function roofline(box, result) {
  const points = result.kernels.filter(k => k.macs).map(k => ({
    kernel: k, intensity: k.macs / Math.max(k.hbm_bytes, k.macs / 1e5), rate: k.macs / k.time_us / 1e6,
  }));
  if (!points.length) return add(box, "p", { class: "hint" }, "No kernel uses the cube.");
  const peak = result.peak_macs / 1e12, slope = result.bandwidth / 1e12, ridge = peak / slope;
  const decades = values => [
    Math.floor(Math.log10(values.reduce((a, b) => Math.min(a, b)))), Math.ceil(Math.log10(values.reduce((a, b) => Math.max(a, b)))),
  ];
  const [x0, x1] = decades([...points.map(p => p.intensity), ridge / 4, ridge * 4]);
  const [y0, y1] = decades([...points.map(p => p.rate), slope * 10 ** x0, peak * 1.2]);
  const x = v => 64 + (Math.log10(v) - x0) / (x1 - x0) * 600, y = v => 300 - (Math.log10(v) - y0) / (y1 - y0) * 285;
  const svg = add(box, "svg", { viewBox: "0 0 700 345" }), tick = n => String(+(10 ** n).toPrecision(1));
  for (let n = x0; n <= x1; n++) {
    add(svg, "path", { d: `M${x(10 ** n)} 15V300`, stroke: "#e4e4e4" });
    add(svg, "text", { x: x(10 ** n), y: 316, "text-anchor": "middle" }, tick(n));
  }
  for (let n = y0; n <= y1; n++) {
    add(svg, "path", { d: `M64 ${y(10 ** n)}H664`, stroke: "#e4e4e4" });
    add(svg, "text", { x: 58, y: y(10 ** n) + 4, "text-anchor": "end" }, tick(n));
  }
  add(svg, "text", { x: 364, y: 338, "text-anchor": "middle" }, "useful MACs per byte of HBM traffic (100000: next to no traffic)");
  add(svg, "text", { transform: "translate(12 160) rotate(-90)", "text-anchor": "middle" }, "TMAC/s");
  add(svg, "path", { d: `M64 ${y(slope * 10 ** x0)}L${x(ridge)} ${y(peak)}H664`, stroke: "#333", fill: "none", "stroke-width": 2 });
  add(svg, "text", { x: 660, y: y(peak) - 6, "text-anchor": "end" }, `16-bit peak, ${number(peak)} TMAC/s`);
  for (const { kernel, intensity, rate } of points) {
    const dot = add(svg, "circle", { cx: x(intensity), cy: y(rate), r: 5, stroke: "#444", fill: new Map(data.colours).get(kernel.name) });
    dot.onpointermove = event => tip(event, `${kernelTitle(kernel)}\n${number(rate, 1)} TMAC/s, bound by ${kernel.bound}`);
    dot.onpointerleave = event => tip(event, "");
  }
}

for (const [id, build] of Object.entries({ summaries: summary, timelines: timeline, tables: table, rooflines: roofline })) {
  data.results.forEach((result, index) => build(section(id, result, index), result, index));
}
for (const [name, colour] of data.colours) add(byId("legend"), "span", { class: "swatch", style: `background:${colour}` }).after(name);
byId("zoom-in").onclick = () => zoom(0.5);
byId("zoom-out").onclick = () => zoom(2);
byId("reset").onclick = () => show(0, total);
byId("cores").onchange = onresize = () => {
  timelines.forEach(line => line.layOut(+byId("cores").value));
  show(view.from, view.span);
};
onresize();
