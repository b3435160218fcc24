// The cube kernels of all runs on one pair of axes. Kernels that would cover each other share a dot.
const DOT = 8;
const MIXED = "#fff";
const MOST_INTENSITY = 1e5;

const intensity = ({ kind }) => kind.macs / Math.max(kind.hbm, kind.macs / MOST_INTENSITY);
const rate = ({ kind, us }) => kind.macs / us / 1e6;
const cubeKernels = allKernels.filter(kernel => kernel.kind.macs).sort((a, b) => b.us - a.us);

function decades(values) {
  const logs = values.map(Math.log10);
  return [Math.floor(largest(logs, log => -log)), Math.ceil(largest(logs, log => log))];
}

// One for each run and each peak that its kernels' types have, in TMAC/s and TB/s.
function roofs() {
  return runs.flatMap(run => {
    const types = new Map(run.kinds.filter(kind => kind.macs && kind.dtype).map(({ dtype }) => [run.peaks[dtype], dtype]));
    return [...types].map(([peak, dtype]) => ({ run, dtype, peak: peak / 1e12, slope: run.bandwidth / 1e12 }));
  });
}

function clusters(kernels, placeOf) {
  const found = [];
  for (const kernel of kernels) {
    const [x, y] = placeOf(kernel);
    const near = found.find(dot => Math.hypot(dot.x - x, dot.y - y) < 2 * DOT + 1);
    if (near) near.kernels.push(kernel);
    else found.push({ x, y, kernels: [kernel] });
  }
  return found;
}

function drawRoofline(box) {
  if (!cubeKernels.length) return add(box, "p", { class: "hint" }, "No kernel uses the cube.");
  const limits = roofs();
  const ridges = limits.map(({ peak, slope }) => peak / slope);
  const [x0, x1] = decades([...cubeKernels.map(intensity), ...ridges.flatMap(ridge => [ridge / 2, ridge * 2])]);
  const [y0, y1] = decades([...cubeKernels.map(rate), ...limits.flatMap(({ peak, slope }) => [peak * 1.3, slope * 10 ** x0])]);
  const width = Math.min(box.clientWidth, 900);
  const [left, right, top, bottom] = [50, width - 14, 12, 330];
  const x = value => left + (Math.log10(value) - x0) / (x1 - x0) * (right - left);
  const y = value => bottom - (Math.log10(value) - y0) / (y1 - y0) * (bottom - top);
  const svg = add(box, "svg", { width, height: bottom + 40 });
  const text = (words, x, y, anchor, more) => add(svg, "text", { x, y, "text-anchor": anchor, ...more }, words);
  const tick = n => (n < 3 ? String(+(10 ** n).toPrecision(1)) : `${10 ** (n - 3)}k`);
  for (let n = x0; n <= x1; n++) {
    add(svg, "path", { d: `M${x(10 ** n)} ${top}V${bottom}`, stroke: "#e4e4e4" });
    text(tick(n), x(10 ** n), bottom + 16, "middle");
  }
  for (let n = y0; n <= y1; n++) {
    add(svg, "path", { d: `M${left} ${y(10 ** n)}H${right}`, stroke: "#e4e4e4" });
    text(tick(n), left - 9, y(10 ** n) + 4, "end");
  }
  text("useful MACs per byte of HBM (100k: it stays in L2)", width / 2, bottom + 34, "middle");
  text("TMAC/s", -bottom / 2, 11, "middle", { transform: "rotate(-90)" });
  for (const { run, dtype, peak, slope } of limits) {
    const d = `M${left} ${y(slope * 10 ** x0)}L${x(peak / slope)} ${y(peak)}H${right}`;
    const dashed = run !== runs[0];
    add(svg, "path", { d, stroke: "#333", fill: "none", "stroke-dasharray": dashed ? "5 4" : "none" });
    const key = run.letter && `${run.letter}, ${dashed ? "dashed, with dark rims" : "solid"}: `;
    add(box, "p", { class: "hint" }, `${key}the ${dtype} peak is ${number(peak)} TMAC/s; HBM gives ${number(slope, 2)} TB/s.`);
  }
  const shown = cubeKernels.filter(kernel => matches(kernel));
  clusters(shown, kernel => [x(intensity(kernel)), y(rate(kernel))]).forEach((dot, index) => drawDot(svg, dot, index));
  const legend = add(box, "p", { class: "controls hint" });
  const kinds = [...new Set(shown.map(kernel => kernel.work))].map(work => [work, colours.get(work)]);
  for (const [name, colour] of [...kinds, ["several kinds or runs", MIXED]]) {
    add(add(legend, "span"), "span", { class: "swatch", style: `background:${colour};outline:1px solid #999` }).after(name);
  }
}

function drawDot(svg, { x, y, kernels }, index) {
  const place = kernels.indexOf(state.selected);
  const kernel = kernels[Math.max(place, 0)];
  const more = kernels.length > 1 ? `\nand ${kernels.length - 1} more here` : "";
  const about = `${title(kernel)}\n${number(rate(kernel), 1)} TMAC/s, bound by ${kernel.bound}${more}`;
  const marks = { role: "button", tabindex: 0, "aria-label": about, "aria-pressed": place >= 0, "data-key": `dot${index}` };
  const dot = add(svg, "g", { class: "dot", ...marks });
  const alike = kernels.every(other => other.work === kernel.work && other.run === kernel.run);
  const [stroke, rim] = place >= 0 ? ["#0b5cad", 4] : kernel.run === runs[0] || !alike ? ["#777", 1] : ["#111", 2];
  add(dot, "circle", { cx: x, cy: y, r: DOT, fill: alike ? colours.get(kernel.name) : MIXED, stroke, "stroke-width": rim });
  if (more) add(dot, "text", { x, y: y + 3, "text-anchor": "middle", "font-size": 9 }, kernels.length > 99 ? "99+" : kernels.length);
  dot.onclick = () => select(kernels[(place + 1) % kernels.length], "roofline");
  dot.addEventListener("keydown", event => event.key === "Enter" && dot.onclick());
  dot.onpointermove = event => tip(event, about);
  dot.onpointerleave = event => tip(event, "");
}
