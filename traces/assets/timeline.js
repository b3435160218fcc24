// One result's timeline on a canvas. All timelines share `view`, in microseconds.
const GUTTER = 150, AXIS = 22, ROW = 17;

class Timeline {
  constructor(canvas, result, data, view) {
    Object.assign(this, { canvas, result, view, pipes: data.pipes, colours: new Map(data.colours) });
  }

  layOut(coresShown) {
    this.rows = [{ label: "kernel" }];
    for (const unit of ["cube", "vector"]) {
      const groups = this.result.details.flatMap(d => d.groups).filter(g => g.unit === unit);
      const cores = groups.reduce((most, g) => Math.max(most, ...g.cores), -1) + 1;
      const pipes = Object.keys(this.pipes).filter(pipe => groups.some(g => g.pipes[pipe]?.length));
      for (let core = 0; core < Math.min(cores, coresShown); core++) {
        pipes.forEach((pipe, i) => this.rows.push({ label: `${unit} ${core}: ${pipe}`, unit, core, pipe, first: !i }));
      }
    }
    // Browsers refuse a canvas much taller than this.
    this.rowHeight = Math.min(ROW, 14000 / this.rows.length);
  }

  get width() { return this.canvas.clientWidth - GUTTER; }
  x(cycle) { return GUTTER + (cycle / this.result.mhz - this.view.from) / this.view.span * this.width; }
  time(x) { return this.view.from + (x - GUTTER) / this.width * this.view.span; }

  group(kernel, row) {
    const { groups } = this.result.details[kernel.detail];
    return groups.find(group => group.unit === row.unit && group.cores.includes(row.core));
  }

  draw() {
    const { canvas, rows, rowHeight } = this, scale = Math.min(devicePixelRatio, 2);
    const height = AXIS + rows.length * rowHeight;
    canvas.style.height = `${height}px`;
    canvas.width = canvas.clientWidth * scale;
    canvas.height = height * scale;
    const pen = canvas.getContext("2d");
    pen.scale(scale, scale);
    pen.font = "12px system-ui, sans-serif";
    pen.textBaseline = "middle";
    this.drawAxis(pen, height);
    const visible = this.result.kernels.filter(k => this.x(k.start + k.cycles) > GUTTER && this.x(k.start) < canvas.clientWidth);
    rows.forEach((row, index) => {
      const y = AXIS + index * rowHeight;
      pen.fillStyle = "#ccc";
      if (row.first) pen.fillRect(0, y, canvas.clientWidth, 1);
      pen.fillStyle = "#222";
      pen.fillText(row.label, 2, y + rowHeight / 2);
      for (const kernel of visible) {
        if (row.pipe) this.drawPipe(pen, kernel, row, y);
        else this.drawKernel(pen, kernel, y);
      }
    });
  }

  drawAxis(pen, height) {
    const { from, span } = this.view, power = 10 ** Math.floor(Math.log10(span / 10));
    const step = [1, 2, 5, 10].map(n => n * power).find(n => span / n <= 10);
    for (let tick = Math.ceil(from / step); tick * step < from + span; tick++) {
      const x = this.x(tick * step * this.result.mhz);
      pen.fillStyle = "#eee";
      pen.fillRect(x, 0, 1, height);
      pen.fillStyle = "#555";
      pen.fillText(`${+(tick * step).toPrecision(10)} µs`, x + 3, AXIS / 2);
    }
  }

  // Fills the visible part of a span of cycles, and returns its left edge and width.
  bar(pen, start, cycles, y) {
    const left = Math.max(this.x(start), GUTTER), width = Math.min(this.x(start + cycles), this.canvas.clientWidth) - left;
    if (width > 0) pen.fillRect(left, y + 2, width > 5 ? width - 1 : width, this.rowHeight - 3);
    return [left, width];
  }

  label(pen, text, [left, width], y, colour) {
    if (width < 24 || pen.measureText(text).width + 6 > width) return;
    pen.fillStyle = colour;
    pen.fillText(text, left + 3, y + this.rowHeight / 2 + 1);
  }

  drawKernel(pen, kernel, y) {
    pen.fillStyle = this.colours.get(kernel.name);
    this.label(pen, kernel.name, this.bar(pen, kernel.start, kernel.cycles, y), y, "#111");
  }

  // Where instructions are too small to see, or were left out, the shade shows the busy share.
  drawPipe(pen, kernel, row, y) {
    const group = this.group(kernel, row), colour = this.pipes[row.pipe];
    if (!group) return;
    const narrow = this.x(kernel.cycles) - this.x(0) < 40;
    const until = narrow ? kernel.launch_cycles : group.cut ?? kernel.cycles, slices = group.pipes[row.pipe] ?? [];
    for (let i = 0; i < slices.length && slices[i] < until; i += 3) {
      pen.fillStyle = colour;
      const place = this.bar(pen, kernel.start + slices[i], slices[i + 1], y);
      if (place[1] >= 24) this.label(pen, this.result.texts[slices[i + 2]].split(" ", 1)[0], place, y, "#fff");
    }
    pen.fillStyle = colour;
    pen.globalAlpha = Math.min(1, kernel.busy[row.pipe] / (kernel.cycles - kernel.launch_cycles || 1));
    this.bar(pen, kernel.start + until, kernel.cycles - until, y);
    pen.globalAlpha = 1;
  }

  // The tooltip for a point of the canvas, or "".
  describe(x, y) {
    const row = this.rows[Math.floor((y - AXIS) / this.rowHeight)], cycle = this.time(x) * this.result.mhz;
    const kernel = this.result.kernels.find(k => k.start <= cycle && cycle < k.start + k.cycles);
    if (x < GUTTER || !row || !kernel) return "";
    const title = kernelTitle(kernel), group = this.group(kernel, row), at = cycle - kernel.start;
    if (!row.pipe) return `${title}\n${kernel.time_us.toFixed(2)} µs on ${kernel.cores} cores, bound by ${kernel.bound}`;
    const slices = group?.pipes[row.pipe] ?? [], slack = this.view.span * this.result.mhz / this.width;
    for (let i = 0; i < slices.length && slices[i] <= at + slack; i += 3) {
      if (at >= slices[i] + Math.max(slices[i + 1], slack)) continue;
      const twin = group.cores[0] === row.core ? "" : `\n(GM offsets as on core ${group.cores[0]})`;
      return `${title}\n${this.result.texts[slices[i + 2]]}\n${slices[i + 1]} cycles, from cycle ${slices[i]}${twin}`;
    }
    if (group?.cut != null && at >= group.cut) return `${title}\nlater instructions are left out to keep this file small`;
    return `${title}\n${at < kernel.launch_cycles ? "launching" : `${row.label} is idle`}`;
  }
}

function kernelTitle(kernel) {
  return kernel.layer ? `${kernel.layer}: ${kernel.name}` : kernel.name;
}
