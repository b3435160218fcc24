// Rows along the time, on a canvas. All share their scale, and each run has its own place.
const AXIS = 20;
const ROW = 17;
const LEAST_SPAN = 0.005; // µs
const TALLEST = 14000; // browsers refuse a canvas much taller
const CLICK = 4; // pixels that a pointer may move without dragging

const longestRun = () => Math.max(...runs.map(run => run.us), LEAST_SPAN);
const spanOf = us => clamp(us, LEAST_SPAN, longestRun());
const span = () => spanOf(getNumber("span", Infinity));
const from = run => clamp(getNumber(run.key("from"), 0), 0, longestRun() - span());

// The changes that show `across` microseconds, from where `startOf` says for each run.
function showing(across, startOf) {
  const own = spanOf(across);
  const written = us => (own < longestRun() ? +us.toFixed(5) : null);
  const starts = runs.map(run => [run.key("from"), written(clamp(startOf(run, own), 0, longestRun() - own))]);
  return { span: written(own), ...Object.fromEntries(starts) };
}

const panning = us => showing(span(), run => from(run) + us);

// `fixed` is the share of the width that stays in place.
const zoomingAt = (factor, fixed) => showing(span() * factor, (run, across) => from(run) + (span() - across) * fixed);

// Towards what is chosen, or else the middle.
function zooming(factor) {
  return showing(span() * factor, (run, across) => {
    const own = chosenStretches(run);
    const middle = own.length ? (own[0].start + endOf(own.at(-1))) / 2 / run.mhz : from(run) + span() / 2;
    return middle - across / 2;
  });
}

function chosenStretches(run) {
  const [launch, instruction] = [chosenLaunch(), chosenInstruction()];
  if (launch && instruction && launch.kernel.run === run) return [{ start: launch.start + instruction.start, cycles: instruction.cycles }];
  return launch ? marked(launch, run) : [chosenPass(run)].filter(Boolean);
}

// The changes that fill the width with some stretches, which `stretchesOf` gives for each run.
function framing(stretchesOf, times = 1.2) {
  const extents = new Map(runs.map(run => [run, stretchesOf(run)]).filter(([, own]) => own.length)
    .map(([run, own]) => [run, [own[0].start / run.mhz, endOf(own.at(-1)) / run.mhz]]));
  const longest = Math.max(...[...extents.values()].map(([start, end]) => end - start));
  return showing(times * longest, (run, across) => (extents.has(run) ? extents.get(run)[0] - (across - longest) / 2 : from(run)));
}

const goingTo = launch => ({ ...choosing(launch), ...framing(run => marked(launch, run)) });

function rangeText() {
  return runs.map(run => `${run.letter && `${run.letter}: `}${hundredths(from(run))} to ${hundredths(from(run) + span())} µs`).join("; ");
}

// `rowsOf` gives the rows. Each has a `label`, a `height` and `draw`, and may have a `rule` above it.
// Its `at` takes a cycle, and gives the `text` there and a function for the `changes` that a click makes.
// `onArrow` gives the changes for an arrow key.
class Lanes {
  constructor(box, run, { label, rowsOf, onArrow }) {
    Object.assign(this, { run, rowsOf, onArrow });
    this.canvas = add(box, "canvas", { tabindex: 0, role: "application", "aria-label": label });
    this.listenToPointers();
    this.listenToKeys();
    view(() => this.draw());
  }

  x(cycle) {
    return (cycle / this.run.mhz - this.from) / this.span * this.width;
  }

  cycleAt(x) {
    return (this.from + x / this.width * this.span) * this.run.mhz;
  }

  get cyclesPerPixel() {
    return this.span * this.run.mhz / this.width;
  }

  // The left edge and the width of what is in view of a stretch of cycles.
  place({ start, cycles }) {
    const left = Math.max(this.x(start), 0);
    return [left, Math.min(this.x(start + cycles), this.width) - left];
  }

  itemsOf(track) {
    return itemsBetween(track, this.cycleAt(0), this.cycleAt(this.width), SPELT_OUT_FROM * this.cyclesPerPixel);
  }

  layOut() {
    const gutter = this.canvas.clientWidth < 500 ? 92 : 108;
    Object.assign(this, { from: from(this.run), span: span(), gutter, width: Math.max(this.canvas.clientWidth - gutter, 1) });
    this.rows = this.rowsOf(this);
    const shrink = Math.min(TALLEST / sum(this.rows, row => row.height), 1);
    this.height = AXIS;
    for (const row of this.rows) {
      Object.assign(row, { y: this.height, height: row.height * shrink });
      this.height += row.height;
    }
  }

  draw() {
    this.layOut();
    const { canvas, gutter, width, height } = this;
    const scale = height > 4000 ? 1 : Math.min(devicePixelRatio, 2);
    canvas.style.height = `${height}px`;
    Object.assign(canvas, { width: (gutter + width) * scale, height: height * scale });
    const pen = this.pen = canvas.getContext("2d");
    pen.scale(scale, scale);
    pen.translate(gutter, 0);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
    this.drawAxis();
    this.outlines = [];
    for (const row of this.rows) {
      if (row.rule) this.fill("#ccc", -gutter, row.y, gutter + width, 1);
      pen.fillStyle = "#222";
      if (row.height > 8) pen.fillText(row.label, -gutter, row.y + Math.min(row.height, ROW) / 2 + 1, gutter - 4);
      row.draw(row);
    }
    Object.assign(pen, { strokeStyle: "#0b5cad", lineWidth: 2 });
    for (const outline of this.outlines) pen.strokeRect(...outline);
  }

  drawAxis() {
    const { pen } = this;
    const [unit, us] = this.span < 1e4 ? ["µs", 1] : ["ms", 1000];
    const longest = pen.measureText(hundredths((this.from + this.span) / us)).width;
    const step = tickStep(this.span, Math.max(this.width / Math.max(longest + 24, 80), 2));
    pen.fillStyle = "#555";
    pen.fillText(unit, -this.gutter, AXIS / 2);
    for (let tick = Math.ceil(this.from / step); tick * step < this.from + this.span; tick++) {
      const x = this.x(tick * step * this.run.mhz);
      const text = (tick * step / us).toLocaleString("en-US", { maximumFractionDigits: 4 });
      pen.fillRect(x, 4, 1, AXIS - 5);
      if (x + 3 + pen.measureText(text).width < this.width) pen.fillText(text, x + 3, AXIS / 2);
    }
  }

  fill(colour, ...rectangle) {
    this.pen.fillStyle = colour;
    this.pen.fillRect(...rectangle);
  }

  // Around a stretch, in one row or in all.
  outline(stretch, row = { y: AXIS, height: this.height - AXIS - 1 }) {
    const [left, width] = this.place(stretch);
    if (width > 0) this.outlines.push([left, row.y, width, row.height]);
  }

  block(row, stretch, colour, ...names) {
    const [left, width] = this.place(stretch);
    if (width <= 0) return;
    this.fill(colour, left, row.y + 2, width > 3 ? width - 1 : width, row.height - 3);
    this.write(row, stretch, "#111", ...names);
  }

  // The first of the texts that fits.
  write(row, stretch, colour, ...texts) {
    const [left, width] = this.place(stretch);
    const text = width >= 10 && row.height >= 12 && texts.find(own => this.pen.measureText(own).width + 5 <= width);
    if (!text) return;
    this.pen.fillStyle = colour;
    this.pen.fillText(text, left + 2, row.y + row.height / 2 + 1);
  }

  // Each column of pixels is as dark as it is covered, however thin the stretches are.
  // `coverAll` calls its argument with each stretch, and the share of it that counts.
  shade(row, colour, coverAll) {
    const ink = new Float32Array(Math.ceil(this.width));
    coverAll((stretch, level = 1) => {
      const [left, width] = this.place(stretch);
      for (let x = Math.floor(left); width > 0 && x < left + width; x++) {
        ink[x] += level * (Math.min(x + 1, left + width) - Math.max(x, left));
      }
    });
    ink.forEach((level, x) => {
      this.pen.globalAlpha = Math.min(level, 1);
      if (level) this.fill(colour, x, row.y + 2, 1, row.height - 3);
    });
    this.pen.globalAlpha = 1;
  }

  at({ offsetX, offsetY }) {
    const row = this.rows.find(({ y, height }) => y <= offsetY && offsetY < y + height);
    return (offsetX >= this.gutter && row?.at(this.cycleAt(offsetX - this.gutter))) || {};
  }

  shareAt(clientX) {
    return (clientX - this.canvas.getBoundingClientRect().left - this.gutter) / this.width;
  }

  listenToPointers() {
    const { canvas } = this;
    const down = new Map(); // each pointer's last place
    let hasMoved = false;
    canvas.addEventListener("wheel", event => {
      if (!event.ctrlKey && !event.metaKey) return; // the wheel alone scrolls the page
      event.preventDefault();
      change(zoomingAt(Math.exp(event.deltaY * (event.deltaMode ? 0.06 : 0.003)), this.shareAt(event.clientX)), "drag");
    }, { passive: false });
    canvas.onpointerdown = event => {
      hasMoved = down.size > 0;
      down.set(event.pointerId, event);
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = event => {
      const last = down.get(event.pointerId);
      if (!last) return tip(event, this.at(event).text ?? "");
      hasMoved ||= Math.abs(event.clientX - last.clientX) > CLICK;
      if (!hasMoved) return;
      down.set(event.pointerId, event);
      const other = [...down.values()].find(own => own !== event);
      const apart = own => Math.max(Math.hypot(own.clientX - other.clientX, own.clientY - other.clientY), 1);
      if (other) change(zoomingAt(apart(last) / apart(event), this.shareAt(other.clientX)), "drag");
      else change(panning((last.clientX - event.clientX) / this.width * this.span), "drag");
    };
    canvas.onpointerup = event => {
      if (down.delete(event.pointerId) && !hasMoved) change(this.at(event).changes?.() ?? {});
    };
    canvas.onpointercancel = event => down.delete(event.pointerId);
    canvas.onpointerleave = event => tip(event, "");
    canvas.ondblclick = () => chosenLaunch() && change(framing(run => marked(chosenLaunch(), run)));
  }

  listenToKeys() {
    this.canvas.onkeydown = event => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      const factor = { "+": 0.5, "=": 0.5, "-": 2, 0: Infinity }[event.key];
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const changes = factor ? zooming(factor) : step && event.shiftKey ? panning(step * this.span / 4) : this.onArrow(event.key);
      if (!changes) return;
      event.preventDefault();
      change(changes, "keys");
    };
  }
}
