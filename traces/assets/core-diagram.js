// The core's buffers and units, with the pipes between them.
const BOXES = {
  gm: [0, 2, 360, 34],
  l1: [0, 78, 190, 44],
  l0a: [0, 162, 92, 44],
  l0b: [98, 162, 92, 44],
  l0c: [0, 292, 190, 44],
  ub: [244, 162, 116, 44],
};
const UNITS = { cube: [30, 236, 130, 26], vector: [244, 236, 116, 26], scalar: [244, 301, 116, 26] };
// From, to, the corners of the arrow, and its label with that label's place.
const PATHS = [
  ["gm", "l1", [70, 36, 70, 78], "mte2", 77, 60],
  ["l1", "l0a", [46, 122, 46, 162], "mte1", 53, 145],
  ["l1", "l0b", [144, 122, 144, 162], "mte1", 151, 145],
  ["l0a", "l0c", [60, 206, 60, 236]],
  ["l0b", "l0c", [130, 206, 130, 236]],
  ["l0a", "l0c", [95, 262, 95, 292]],
  ["l0c", "gm", [190, 304, 204, 304, 204, 36], "fixpipe", 163, 60],
  ["l0c", "ub", [190, 324, 226, 324, 226, 196, 244, 196]],
  ["ub", "l1", [244, 172, 226, 172, 226, 100, 190, 100]],
  ["gm", "ub", [262, 36, 262, 162], "mte2", 269, 60],
  ["ub", "gm", [344, 162, 344, 36], "mte3", 311, 145],
  ["ub", "ub", [282, 206, 282, 236]],
  ["ub", "ub", [322, 236, 322, 206]],
];
const FEATURES = { "l0c>gm": "fixpipe", "l0c>ub": "l0c_to_ub", "ub>l1": "ub_to_l1" };

const touches = (spans, memory) => spans.some(([own]) => own === memory);
const has = memory => memory === "gm" || memory in data.buffers;

function drawDiagram(svg, held) {
  const busy = lanes.map(doing).filter(({ kind }) => kind === "busy").map(({ x }) => x);
  for (const path of PATHS) drawPath(svg, path, busy);
  for (const memory of Object.keys(BOXES)) drawBuffer(svg, memory, held.get(memory) ?? []);
  for (const [pipe, [x, y, width, height]] of Object.entries(UNITS)) {
    const exists = pipe === "scalar" || has(pipe === "cube" ? "l0c" : "ub");
    const group = add(svg, "g", { class: exists ? "" : "absent", "data-unit": pipe });
    const colour = data.pipes[pipe], works = busy.some(own => own.pipe === pipe);
    add(group, "rect", { x, y, width, height, rx: 13, stroke: colour, fill: colour, "fill-opacity": works ? 0.55 : 0.08 });
    add(group, "text", { x: x + width / 2, y: y + 17, "text-anchor": "middle", class: "name" }, `${pipe} unit`);
  }
}

function drawPath(svg, [from, to, corners, label, labelX, labelY], busy) {
  const feature = FEATURES[`${from}>${to}`];
  if (feature && !data.features.includes(feature)) return;
  const uses = x => touches(x.writes, to) && (touches(x.reads, from) || (to === from && !x.reads.length));
  const user = [current(), ...busy].find(uses);
  const colour = user ? data.pipes[user.pipe] : "#b5b5b5", width = user === current() ? 4 : user ? 2.5 : 1.2;
  const kind = has(from) && has(to) ? (user === current() ? "current" : "") : "absent";
  const group = add(svg, "g", { class: kind, "data-path": `${from}>${to}` });
  const [x0, y0, x, y] = corners.slice(-4), [dx, dy] = [Math.sign(x - x0), Math.sign(y - y0)];
  const [backX, backY] = [x - 8 * dx, y - 8 * dy];
  const points = [...corners.slice(0, -2), backX, backY].join(" ");
  add(group, "polyline", { points, class: "path", stroke: colour, "stroke-width": width });
  const head = [x, y, backX + 5 * dy, backY + 5 * dx, backX - 5 * dy, backY - 5 * dx];
  add(group, "polygon", { points: head.join(" "), fill: colour });
  if (label) add(group, "text", { x: labelX, y: labelY }, label);
}

function drawBuffer(svg, memory, tiles) {
  const [x, y, width, height] = BOXES[memory], { reads, writes } = current();
  const role = touches(writes, memory) ? "writes" : touches(reads, memory) ? "reads" : "";
  const group = add(svg, "g", { class: has(memory) ? role : "absent", "data-memory": memory });
  add(group, "rect", { x: x + 1, y, width: width - 2, height, rx: 3, class: "box" });
  add(group, "text", { x: x + 6, y: y + 14, class: "name" }, memoryName(memory));
  const note = text => add(group, "text", { x: x + width - 6, y: y + 14, "text-anchor": "end", class: "note" }, text);
  if (memory === "gm") {
    note("global memory: L2 and HBM");
    const names = [...reads, ...writes].filter(([own]) => own === "gm").map(([, name, low]) => `${name}[${low}]`);
    add(group, "text", { x: x + 6, y: y + 28 }, names.join(", "));
    return;
  }
  if (!has(memory)) return;
  note(sizeText(data.buffers[memory]));
  // The bar spans only the part that is used, or a small kernel's tiles would be too thin to see.
  const scale = (width - 12) / (reach.get(memory) ?? 1);
  add(group, "rect", { x: x + 6, y: y + 19, width: width - 12, height: 11, fill: "#e4e6ea" });
  for (const { x: writer, low, high } of tiles) {
    const place = { x: x + 6 + low * scale, y: y + 19, width: Math.max((high - low) * scale, 1), height: 11 };
    const opacity = writer === current() ? 1 : 0.45;
    add(group, "rect", { ...place, class: "held", fill: data.pipes[writer.pipe], "fill-opacity": opacity, stroke: "#fff" });
  }
  const used = reach.has(memory) ? `uses ${sizeText(reach.get(memory))}` : "not used";
  add(group, "text", { x: x + 6, y: y + 40, class: "note" }, used);
}
