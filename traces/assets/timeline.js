// A run's timeline on a canvas. Timelines share their scale, but each has its own place.
const AXIS = 20;
const ROW = 17;
const MEMORY_ROW = 44;
const LEAST_SPAN = 0.005;
const TALLEST = 14000; // browsers refuse a canvas much taller
const longestRun = Math.max(...runs.map(run => run.us), LEAST_SPAN);
const timelines = [];
let span = longestRun; // microseconds across

function showTimelines() {
  timelines.forEach(line => line.draw());
  const [{ from }] = timelines;
  byId("range").textContent = `${number(from, 2)} to ${number(from + span, 2)} µs`;
}

// `fixed` is the share of the width that stays in place.
function zoom(factor, fixed = 0.5) {
  const before = span;
  span = Math.min(Math.max(span * factor, LEAST_SPAN), longestRun);
  pan((before - span) * fixed);
}

function pan(us) {
  timelines.forEach(line => line.moveTo(line.from + us));
  showTimelines();
}

// To a kernel, and in the other run to what does the same work.
function zoomTo(kernel) {
  const stretches = timelines.map(({ run }) => {
    const own = run === kernel.run ? [kernel] : counterparts(kernel, run);
    return own.length ? [own[0].start / run.mhz, own.at(-1).start / run.mhz + own.at(-1).us] : null;
  });
  span = Math.min(Math.max(...stretches.map(own => (own ? 1.2 * (own[1] - own[0]) : 0)), LEAST_SPAN), longestRun);
  stretches.forEach((own, side) => own && timelines[side].moveTo(own[0] - span / 12));
}

// The stretches of kernels that have one value of `key` and one phase.
function stretchesOf(kernels, key) {
  const found = [];
  for (const { [key]: name, phase, start, cycles } of kernels) {
    const last = found.at(-1);
    if (last?.name === name && last.phase === phase) last.cycles += cycles;
    else found.push({ name, phase, start, cycles });
  }
  return found.filter(stretch => stretch.name);
}

// The place of the first item that ends after a cycle.
function firstAfter(items, cycle) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (items[middle].start + items[middle].cycles > cycle) high = middle;
    else low = middle + 1;
  }
  return low;
}

// The group of like cores that a row shows for a kind of kernel. Core -1 is the slowest.
function groupOf(kind, { unit, core }) {
  if (!kind.groups) return undefined;
  if (!kind.seats) {
    kind.seats = { cube: [], vector: [] };
    for (const group of kind.groups) {
      const seats = kind.seats[group.unit];
      for (const number of group.cores) seats[number + 1] = group;
      if (!seats[0] || group.end > seats[0].end) seats[0] = group;
    }
  }
  return kind.seats[unit][core + 1];
}

// What the file leaves out of a pipe's instructions: from when, and how busy it is from then on.
function restOf(kind, group, pipe) {
  const slices = group.slices[pipe] ?? [];
  let left = group.busy[pipe] ?? 0;
  for (let i = 1; i < slices.length; i += 3) left -= slices[i];
  const from = slices.length ? slices.at(-3) + slices.at(-2) : kind.launch;
  return { from, level: left / Math.max(group.end - from, 1) };
}

class Timeline {
  constructor(box, run) {
    Object.assign(this, { run, from: 0, shown: null });
    if (run.letter) add(box, "h3", {}, `${run.letter}: ${run.chip}`);
    this.canvas = add(box, "canvas", { tabindex: 0, "aria-label": "Timeline. Arrow keys choose a kernel; + and - zoom." });
    this.listen();
  }

  layOut(coresShown) {
    const { kernels, kinds } = this.run;
    const groups = kinds.flatMap(kind => kind.groups ?? []);
    this.rows = [
      ...["phase", "layer"].map(label => ({ label, items: stretchesOf(kernels, label) })).filter(row => row.items.length),
      { label: "kernel", items: kernels },
    ];
    for (const unit of ["cube", "vector"]) {
      const own = groups.filter(group => group.unit === unit);
      const count = Math.min(own.reduce((most, group) => Math.max(most, ...group.cores), -1) + 1, coresShown);
      const pipes = PIPES.filter(pipe => own.some(group => group.busy[pipe]));
      for (const core of coresShown ? Array(count).keys() : [-1]) {
        const name = core < 0 ? unit : `${unit} ${core}`;
        pipes.forEach((pipe, i) => this.rows.push({ label: `${name}: ${pipe}`, unit, core, pipe, first: !i }));
      }
    }
    this.rows.push({ label: "memory", first: true });
    const each = Math.min(coresShown > 4 ? 12 : ROW, TALLEST / this.rows.length);
    this.height = AXIS;
    for (const row of this.rows) {
      Object.assign(row, { y: this.height, height: row.pipe ? each : row.items ? ROW : MEMORY_ROW });
      this.height += row.height;
    }
    this.gutter = coresShown ? 108 : 92;
    this.width = Math.max(this.canvas.clientWidth - this.gutter, 1);
  }

  moveTo(from) {
    this.from = Math.min(Math.max(from, 0), longestRun - span);
  }

  x(cycle) {
    return (cycle / this.run.mhz - this.from) / span * this.width;
  }

  cycleAt(x) {
    return (this.from + x / this.width * span) * this.run.mhz;
  }

  visible(items) {
    return items.slice(firstAfter(items, this.cycleAt(0)), firstAfter(items, this.cycleAt(this.width)) + 1);
  }

  draw() {
    const { canvas, gutter, width, height } = this;
    const scale = height > 4000 ? 1 : Math.min(devicePixelRatio, 2);
    canvas.style.height = `${height}px`;
    Object.assign(canvas, { width: (gutter + width) * scale, height: height * scale });
    const pen = canvas.getContext("2d");
    pen.scale(scale, scale);
    pen.translate(gutter, 0);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
    this.drawAxis(pen);
    const kernels = this.visible(this.run.kernels);
    for (const row of this.rows) {
      pen.fillStyle = "#ccc";
      if (row.first) pen.fillRect(-gutter, row.y, gutter + width, 1);
      pen.fillStyle = "#222";
      if (row.height > 8) pen.fillText(row.label, -gutter, row.y + Math.min(row.height, ROW) / 2 + 1, gutter - 4);
      if (row.pipe) this.drawPipe(pen, row, kernels);
      else if (row.items) this.drawNames(pen, row);
      else this.drawMemory(pen, row, kernels);
    }
    for (const kernel of this.shown ?? []) {
      const [left, across] = this.place(kernel.start, kernel.cycles);
      Object.assign(pen, { strokeStyle: "#0b5cad", lineWidth: 2 });
      if (across > 0) pen.strokeRect(left, AXIS, across, height - AXIS - 1);
    }
  }

  drawAxis(pen) {
    const ticks = Math.max(this.width / 90, 2);
    const power = 10 ** Math.floor(Math.log10(span / ticks));
    const step = [1, 2, 5, 10].map(n => n * power).find(n => span / n <= ticks);
    pen.fillStyle = "#555";
    pen.fillText("µs", -this.gutter, AXIS / 2);
    for (let tick = Math.ceil(this.from / step); tick * step < this.from + span; tick++) {
      const x = this.x(tick * step * this.run.mhz);
      const text = (+(tick * step).toPrecision(12)).toLocaleString("en-US", { maximumFractionDigits: 4 });
      pen.fillRect(x, 4, 1, AXIS - 5);
      if (x + 3 + pen.measureText(text).width < this.width) pen.fillText(text, x + 3, AXIS / 2);
    }
  }

  // The left edge and the width of what is in view of a stretch of cycles.
  place(start, cycles) {
    const left = Math.max(this.x(start), 0);
    return [left, Math.min(this.x(start + cycles), this.width) - left];
  }

  label(pen, text, [left, width], row, colour) {
    if (width < 24 || row.height < 12 || pen.measureText(text).width + 6 > width) return;
    pen.fillStyle = colour;
    pen.fillText(text, left + 3, row.y + row.height / 2 + 1);
  }

  drawNames(pen, row) {
    for (const item of this.visible(row.items)) {
      const [left, width] = this.place(item.start, item.cycles);
      if (width <= 0) continue;
      const filteredOut = item.kind && !matches(item);
      pen.fillStyle = filteredOut ? "#f6f6f6" : item.kind ? colours.get(item.name) : (row.label === "phase" && data.phases[item.phase]) || "#dcdcdc";
      pen.fillRect(left, row.y + 2, width > 3 ? width - 1 : width, row.height - 3);
      this.label(pen, item.name, [left, width], row, "#111");
    }
  }

  drawMemory(pen, row, kernels) {
    pen.fillStyle = "#555";
    pen.fillText(`to ${sizeText(this.run.peakMemory)}`, -this.gutter, row.y + 24);
    const heights = new Float32Array(Math.ceil(this.width));
    for (const { start, cycles, memory } of kernels) {
      const [left, width] = this.place(start, cycles);
      const height = (row.height - 4) * memory / (this.run.peakMemory || 1);
      for (let x = Math.floor(left); width > 0 && x < left + width; x++) heights[x] = Math.max(heights[x], height);
    }
    pen.fillStyle = "#9aa7b8";
    heights.forEach((height, x) => pen.fillRect(x, row.y + row.height - height, 1, height));
  }

  // Each column of pixels is as dark as the pipe is busy in it, however thin the instructions are.
  drawPipe(pen, row, kernels) {
    const ink = new Float32Array(Math.ceil(this.width));
    const wide = [];
    const cover = (start, cycles, level) => {
      const [left, width] = this.place(start, cycles);
      for (let x = Math.floor(left); width > 0 && x < left + width; x++) {
        ink[x] += level * (Math.min(x + 1, left + width) - Math.max(x, left));
      }
      return [left, width];
    };
    for (const { kind, start, cycles } of kernels) {
      const group = groupOf(kind, row);
      if (!group?.busy[row.pipe]) continue;
      if (this.x(cycles) - this.x(0) < 3) {
        cover(start, cycles, group.busy[row.pipe] / cycles);
        continue;
      }
      const slices = group.slices[row.pipe] ?? [];
      for (let i = 0; i < slices.length; i += 3) {
        const place = cover(start + slices[i], slices[i + 1], 1);
        if (place[1] >= 24) wide.push([place, this.run.texts[slices[i + 2]]]);
      }
      const { from, level } = restOf(kind, group, row.pipe);
      if (level > 0) cover(start + from, group.end - from, level);
    }
    pen.fillStyle = data.pipes[row.pipe];
    ink.forEach((level, x) => {
      if (!level) return;
      pen.globalAlpha = Math.min(level, 1);
      pen.fillRect(x, row.y + 2, 1, row.height - 3);
    });
    pen.globalAlpha = 1;
    for (const [place, text] of wide) {
      pen.clearRect(place[0], row.y + 2, 0.6, row.height - 3);
      this.label(pen, row.pipe === "scalar" ? "set-up and issue" : text.split(" ", 1)[0], place, row, "#fff");
    }
  }

  // The kernel under the pointer, and what its row says there.
  at({ offsetX, offsetY }) {
    const row = this.rows.find(({ y, height }) => y <= offsetY && offsetY < y + height);
    const cycle = this.cycleAt(offsetX - this.gutter);
    const kernel = row && offsetX >= this.gutter && this.run.kernels[firstAfter(this.run.kernels, cycle)];
    if (!kernel) return {};
    if (row.pipe) return { kernel, note: this.describePipe(kernel, row, cycle - kernel.start) };
    const about = `${timeText(kernel.us)} from ${number(kernel.start / this.run.mhz, 2)} µs, bound by ${kernel.bound}`;
    return { kernel, note: row.items ? about : `${sizeText(kernel.memory)} of HBM in use` };
  }

  describePipe({ kind, start }, row, cycle) {
    const group = groupOf(kind, row);
    if (!group) return `it does not use ${row.core < 0 ? `a ${row.unit} core` : `${row.unit} core ${row.core}`}`;
    const core = row.core < 0 ? group.cores[0] : row.core;
    const where = `${row.unit} core ${core}, ${row.pipe}`;
    const slices = group.slices[row.pipe] ?? [];
    const slack = span * this.run.mhz / this.width;
    for (let i = 0; i < slices.length && slices[i] <= cycle + slack; i += 3) {
      if (cycle >= slices[i] + Math.max(slices[i + 1], slack)) continue;
      const from = ((start + slices[i]) / this.run.mhz).toFixed(3);
      const twin = group.cores[0] === core ? "" : `\n(GM offsets as on core ${group.cores[0]})`;
      return `${where}: ${number(slices[i + 1])} cycles from ${from} µs\n${this.run.texts[slices[i + 2]]}${twin}`;
    }
    const { from, level } = restOf(kind, group, row.pipe);
    if (level > 0 && from <= cycle && cycle < group.end) {
      return `${where}: ${percent(level)} busy; these instructions are left out, to keep the file small`;
    }
    return `${where}: ${cycle < kind.launch ? "launching" : "idle"}`;
  }

  listen() {
    const { canvas } = this;
    let drag = null;
    canvas.addEventListener("wheel", event => {
      if (!event.ctrlKey && !event.metaKey) return; // the wheel alone scrolls the page
      event.preventDefault();
      zoom(Math.exp(event.deltaY * (event.deltaMode ? 0.06 : 0.003)), (event.offsetX - this.gutter) / this.width);
    }, { passive: false });
    canvas.onpointerdown = event => {
      drag = { x: event.clientX, moved: false };
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = event => {
      if (drag && (drag.moved || Math.abs(event.clientX - drag.x) > 4)) {
        pan((drag.x - event.clientX) / this.width * span);
        drag = { x: event.clientX, moved: true };
      }
      const { kernel, note } = this.at(event);
      tip(event, kernel ? `${title(kernel)}\n${note}` : "");
    };
    canvas.onpointerup = event => {
      const { kernel, note } = this.at(event);
      if (kernel && drag && !drag.moved) select(kernel, "timeline", note);
      drag = null;
    };
    canvas.onpointercancel = () => { drag = null; };
    canvas.onpointerleave = event => tip(event, "");
    canvas.ondblclick = () => state.selected && select(state.selected, "zoom", state.note);
    canvas.onkeydown = event => {
      const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
      const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
      const next = step && this.run.kernels[state.selected?.run === this.run ? state.selected.index + step : 0];
      if (event.ctrlKey || event.metaKey || !(next || factor)) return;
      event.preventDefault();
      if (next) select(next, "zoom");
      else zoom(factor);
    };
  }
}

function layOutTimelines() {
  timelines.forEach(line => line.layOut(+byId("cores").value));
  showTimelines();
}

function setUpTimelines() {
  timelines.push(...runs.map(run => new Timeline(byId("timelines"), run)));
  byId("zoom-in").onclick = () => zoom(0.5);
  byId("zoom-out").onclick = () => zoom(2);
  byId("reset").onclick = () => zoom(Infinity);
  byId("peak").onclick = () => select(largest((state.selected?.run ?? runs[0]).kernels, k => k.memory), "zoom", "the most memory is in use here");
  byId("cores").onchange = layOutTimelines;
  layOutTimelines();
  on("filter", showTimelines);
  on("select", (kernel, source) => {
    for (const line of timelines) line.shown = kernel && (line.run === kernel.run ? [kernel] : counterparts(kernel, line.run));
    if (kernel && source !== "timeline") zoomTo(kernel);
    else if (kernel) alignOthers(kernel);
    showTimelines();
  });
}

// Puts the same work in the other run under a kernel, at the scale that is shown.
function alignOthers(kernel) {
  const own = timelines.find(line => line.run === kernel.run);
  const offset = kernel.start / kernel.run.mhz - own.from;
  for (const line of timelines) {
    if (line !== own && line.shown.length) line.moveTo(line.shown[0].start / line.run.mhz - offset);
  }
}
