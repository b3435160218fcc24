// Points on two axes, each at its true place, for the pointer and the keys.
const REACH = 9; // pixels from a point within which others count as near it
const PLOT = { left: 58, right: 16, top: 12, height: 270, below: 40 };

// An axis has a `label`, and is `log` or linear. It covers the `values`, and `format` writes its ticks.
function scaleOf({ log, values, format }, start, end) {
  const onAxis = log ? Math.log10 : Number;
  let [low, high] = [value => -value, Number].map(of => onAxis(largest(values, of)));
  const room = high - low || Math.abs(high) / 10 || 1;
  const step = log ? Math.ceil(room / Math.abs(end - start) * 64) : tickStep(room, Math.abs(end - start) / 80);
  [low, high] = [Math.floor((low - room / 50) / step), Math.ceil((high + room / 50) / step)];
  const ticks = Array.from({ length: high - low + 1 }, (_, n) => (log ? 10 ** ((low + n) * step) : (low + n) * step));
  return {
    ticks: ticks.map(value => [value, format(value)]),
    least: ticks[0],
    most: ticks.at(-1),
    at: value => start + (onAxis(value) / step - low) / (high - low) * (end - start),
  };
}

// A point has `x`, `y`, a `colour`, `about` for its tooltip, and may have a `rim` and a `mark`.
// `lines` takes the two scales, and gives each line's `through` and whether it is `dashed`.
// `choose` gives the changes to the state for a point; the arrows go on from `current`.
// Gives the points that are near the current one.
function drawScatter(box, { id, points, across, up, lines = () => [], current, choose }) {
  const width = Math.min(box.clientWidth, 900);
  const bottom = PLOT.top + PLOT.height;
  const [x, y] = [scaleOf(across, PLOT.left, width - PLOT.right), scaleOf(up, bottom, PLOT.top)];
  const about = `${up.label} against ${across.label}. The arrow keys go through the points.`;
  const svg = add(box, "svg", { width, height: bottom + PLOT.below, tabindex: 0, role: "application", "aria-label": about, "data-key": id });
  drawAxes(svg, x, y, across.label, up.label);
  for (const { through, dashed } of lines(x, y)) {
    const places = through.map(([a, b]) => `${x.at(a)},${y.at(b)}`).join(" ");
    add(svg, "polyline", { points: places, stroke: "#333", fill: "none", "stroke-dasharray": dashed ? "5 4" : "none" });
  }
  const placed = points.map(point => ({ point, left: x.at(point.x), top: y.at(point.y) }));
  for (const own of placed.filter(({ point }) => !point.mark)) drawPoint(svg, own);
  for (const own of placed.filter(({ point }) => point.mark)) drawPoint(svg, own);
  const near = (left, top) => placed
    .map(own => [Math.hypot(own.left - left, own.top - top), own.point])
    .filter(([distance]) => distance <= REACH)
    .sort(([a], [b]) => a - b)
    .map(([, point]) => point);
  const under = ({ clientX, clientY }) => near(clientX - svg.getBoundingClientRect().left, clientY - svg.getBoundingClientRect().top);
  svg.onpointermove = event => {
    const [nearest, ...others] = under(event);
    tip(event, nearest ? nearest.about + (others.length ? `\nand ${plural(others.length, "more point")} near it` : "") : "");
  };
  svg.onpointerleave = event => tip(event, "");
  svg.onclick = event => under(event).length && change(choose(under(event)[0]));
  svg.addEventListener("keydown", event => {
    const step = { ArrowRight: 1, ArrowUp: 1, ArrowLeft: -1, ArrowDown: -1 }[event.key];
    if (!step || !points.length || event.altKey) return;
    event.preventDefault();
    const [first, second] = ["ArrowUp", "ArrowDown"].includes(event.key) ? "yx" : "xy";
    const inOrder = [...points].sort((a, b) => a[first] - b[first] || a[second] - b[second]);
    change(choose(inOrder[clamp(inOrder.indexOf(current) + step, 0, points.length - 1)]), id);
  });
  return current ? near(x.at(current.x), y.at(current.y)) : [];
}

function drawAxes(svg, x, y, across, up) {
  const [left, right, top, bottom] = [x.at(x.least), x.at(x.most), y.at(y.most), y.at(y.least)];
  const text = (words, at, anchor, more) => add(svg, "text", { x: at[0], y: at[1], "text-anchor": anchor, ...more }, words);
  for (const [value, words] of x.ticks) {
    add(svg, "path", { d: `M${x.at(value)} ${top}V${bottom}`, stroke: "#e4e4e4" });
    text(words, [x.at(value) + (value === x.most) * PLOT.right, bottom + 16], value === x.most ? "end" : "middle");
  }
  for (const [value, words] of y.ticks) {
    add(svg, "path", { d: `M${left} ${y.at(value)}H${right}`, stroke: "#e4e4e4" });
    text(words, [left - 6, y.at(value) + 4], "end");
  }
  text(across, [(left + right) / 2, bottom + 34], "middle");
  text(up, [-bottom / 2, 11], "middle", { transform: "rotate(-90)" });
}

function drawPoint(svg, { point: { colour, rim, mark }, left, top }) {
  const outline = mark ? { stroke: "#0b5cad", "stroke-width": 3, class: "chosen" } : { stroke: rim ?? "#777", "stroke-width": rim ? 1.6 : 0.7 };
  add(svg, "circle", { cx: left, cy: top, r: mark ? 7 : 4.5, fill: colour, ...outline });
  if (typeof mark === "string") add(svg, "text", { x: left + 9, y: top - 7, class: "mark" }, mark);
}
