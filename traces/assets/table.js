// Tables that sort, and show a page at a time: the kernels, and a comparison's layers.
const PAGE = 100;

// A column has a `name` and a `value`; a number also has a `format`, and may `rank` by something else.
class Table {
  constructor(box, columns, sortedBy, choose) {
    Object.assign(this, { box, columns, choose, rows: [], page: 0, marked: null });
    this.order = { column: columns.find(column => column.name === sortedBy), sign: -1 };
  }

  setRows(rows) {
    const { column: { value, rank = value }, sign } = this.order;
    const keyed = rows.map(row => [rank(row), row]);
    this.rows = keyed.sort(([a], [b]) => sign * (a < b ? -1 : a > b)).map(([, row]) => row);
    this.turnTo(0);
  }

  turnTo(page) {
    this.page = page;
    redraw(this.box, () => this.draw());
  }

  mark(row) {
    const place = this.rows.indexOf(row);
    this.marked = row;
    if (place >= 0 && Math.floor(place / PAGE) !== this.page) this.turnTo(Math.floor(place / PAGE));
    const lines = [...this.body.rows];
    lines.forEach((line, index) => this.setMark(line, this.page * PAGE + index));
    if (place < 0) return null;
    // Only the table's own box scrolls, so the page stays where the reader is.
    const line = lines[place % PAGE];
    const scroller = this.box.firstChild;
    const least = line.offsetTop + line.offsetHeight - scroller.clientHeight;
    scroller.scrollTop = Math.max(least, Math.min(scroller.scrollTop, line.offsetTop - 30));
    return line;
  }

  setMark(line, place) {
    const marked = this.rows[place] === this.marked;
    line.setAttribute("aria-selected", marked);
    line.tabIndex = marked || place % PAGE === 0 ? 0 : -1;
  }

  draw() {
    const table = add(add(this.box, "div", { class: "scroll" }), "table", { role: "grid" });
    const head = add(add(table, "thead"), "tr");
    for (const column of this.columns) this.drawHeader(head, column);
    this.body = add(table, "tbody");
    const first = this.page * PAGE;
    const end = Math.min(first + PAGE, this.rows.length);
    for (let place = first; place < end; place++) this.drawRow(place);
    if (!this.rows.length) add(this.box, "p", { class: "hint" }, "Nothing matches; clear the search or a filter.");
    if (this.rows.length <= PAGE) return;
    const pager = add(this.box, "p", { class: "controls hint" });
    for (const [label, step, disabled] of [["Previous", -1, !first], ["Next", 1, end === this.rows.length]]) {
      const onclick = () => this.turnTo(this.page + step);
      Object.assign(add(pager, "button", { "data-key": label }, label), { disabled, onclick });
    }
    pager.append(`${number(first + 1)} to ${number(end)} of ${number(this.rows.length)}`);
  }

  drawHeader(head, column) {
    const { name, format } = column;
    const sorted = this.order.column === column;
    const cell = add(head, "th", { class: format ? "" : "text", title: TERMS.get(name) ?? "" });
    if (sorted) cell.setAttribute("aria-sort", this.order.sign > 0 ? "ascending" : "descending");
    add(cell, "button", { "data-key": name }, name).onclick = () => {
      const { scrollLeft } = this.box.firstChild;
      this.order = { column, sign: sorted ? -this.order.sign : format && name !== "#" ? -1 : 1 };
      this.setRows(this.rows);
      this.box.firstChild.scrollLeft = scrollLeft;
    };
  }

  drawRow(place) {
    const line = add(this.body, "tr");
    for (const { value, format, colour } of this.columns) {
      const own = value(this.rows[place]);
      const cell = format ? add(line, "td", {}, format(own)) : add(line, "td", { class: "text", title: own }, own);
      if (colour) cell.prepend(add(cell, "span", { class: "swatch", style: `background:${colour(own)}` }));
    }
    this.setMark(line, place);
    const go = to => {
      this.choose(this.rows[to]);
      this.mark(this.rows[to])?.focus({ preventScroll: true });
    };
    line.onclick = () => go(place);
    line.onkeydown = event => {
      const to = place + { ArrowDown: 1, ArrowUp: -1, Enter: 0, " ": 0 }[event.key];
      if (!this.rows[to]) return;
      event.preventDefault();
      go(to);
    };
  }
}

function kernelTable() {
  const share = value => (value >= 0.005 ? `${number(100 * value)}%` : "");
  const micros = us => number(us, 2);
  const named = key => (allKernels.some(kernel => kernel[key]) ? [{ name: key, value: k => k[key] }] : []);
  const columns = [
    ...(runs.length > 1 ? [{ name: "run", value: k => k.run.letter }] : []),
    { name: "#", value: k => k.index + 1, format: String },
    { name: "µs", value: k => k.us, format: micros },
    { name: "kernel", value: k => k.name, colour: name => colours.get(name) },
    ...named("layer"),
    { name: "bound", value: k => k.bound },
    ...named("phase"),
    ...PIPES.map((name, pipe) => ({ name, value: k => k.kind.busy[pipe] / k.cycles, format: share })),
    { name: "cores", value: k => k.kind.cores, format: number },
    { name: "L2 hits", value: k => k.kind.hits, format: share },
    { name: "padding", value: k => k.kind.padding, format: share },
    { name: "energy", value: k => k.kind.joules, format: energyText },
    { name: "memory", value: k => k.memory, format: sizeText },
  ];
  const table = new Table(byId("kernels"), columns, "µs", kernel => select(kernel, "table"));
  on("filter", () => {
    const rows = allKernels.filter(kernel => matches(kernel));
    byId("matched").textContent = runs.map(run => {
      const own = rows.filter(kernel => kernel.run === run);
      const us = sum(own, kernel => kernel.us);
      return `${run.letter && `${run.letter}: `}${number(own.length)} in ${timeText(us)}, ${percent(us / run.us || 0)} of the time`;
    }).join("; ");
    table.setRows(rows);
  });
  on("select", kernel => table.mark(kernel));
}

function comparisonTables({ by, rows, keys }) {
  byId("comparison").hidden = false;
  byId("keys").open = keys.length <= 6;
  byId("keys").firstChild.textContent = `Chip keys that differ: ${keys.length}`;
  const grid = add(byId("keys"), "table");
  for (const cells of keys.length ? [["key", "A", "B"], ...keys] : []) {
    const line = add(grid, "tr");
    for (const cell of cells) add(line, grid.rows.length > 1 ? "td" : "th", { class: "text" }, cell);
  }
  const micros = us => number(us, 2);
  const change = ([, , a, b]) => b - a;
  const columns = [
    { name: by === "layer" ? "layer" : "kernel", value: row => row[0] },
    { name: "phase", value: row => row[1] },
    { name: "B − A, µs", value: change, rank: row => Math.abs(change(row)), format: us => (us > 0 ? "+" : "") + micros(us) },
    { name: "B / A", value: ([, , a, b]) => b / a, format: ratio => (isFinite(ratio) ? micros(ratio) : "") },
    { name: "A, µs", value: row => row[2], format: micros },
    { name: "B, µs", value: row => row[3], format: micros },
  ];
  const table = new Table(byId("differences"), columns, "B − A, µs", ([name, phase]) => {
    const own = allKernels.filter(kernel => kernel[by] === name && kernel.phase === phase);
    liftFilters({ [by]: name, phase: phase || undefined });
    select(largest(own, kernel => kernel.us), "table");
  });
  table.setRows(rows);
  on("select", kernel => table.mark(rows.find(([name, phase]) => kernel?.[by] === name && kernel.phase === phase)));
}

// All but those that are given.
function liftFilters(kept = {}) {
  state.filters.clear();
  state.search = byId("search").value = "";
  setFilters(kept);
}
