// Two runs or two points side by side: what was set otherwise, and where the time moved.
const LEAST_US = 0.005; // that two decimals show

// Each row is a name, and its text for A and for B.
function drawPairs(box, heading, rows) {
  const grid = add(box, "table", { class: "pairs" });
  for (const cells of [[heading, "A", "B"], ...rows]) {
    const line = add(grid, "tr");
    for (const cell of cells) add(line, grid.rows.length > 1 ? "td" : "th", { class: "text" }, cell);
  }
}

// `groupings` maps a label to a function that gives rows of a `name`, and microseconds `a` and `b`.
function drawDifferences(box, groupings, choosing = {}) {
  const controls = add(box, "p", { class: "controls" });
  const afresh = { "differences.page": null };
  const by = drawToggles(controls, "by", [...groupings.keys()].map(label => [label, label]), afresh);
  const gap = "B − A, µs";
  const first = drawToggles(controls, "first", [["losses", "losses first"], ["gains", "gains first"]], { ...afresh, "differences.sort": null });
  const rows = groupings.get(by)();
  const total = sign => signed(sum(rows, ({ a, b }) => (sign * (b - a) > 0 ? b - a : 0)));
  add(controls, "small", {}, `losses ${total(1)} µs, gains ${total(-1)} µs`);
  drawTable(box, {
    id: "differences",
    label: "Where the time moved",
    rows,
    sort: first === "losses" ? `-${gap}` : gap,
    columns: [
      { name: by, value: row => row.name || "(none)", long: true },
      { name: gap, value: ({ a, b }) => b - a, format: signed },
      { name: "B / A", value: ({ a, b }) => (a >= LEAST_US ? b / a : null), format: hundredths },
      { name: "A, µs", value: row => row.a, format: hundredths },
      { name: "B, µs", value: row => row.b, format: hundredths },
    ],
    ...choosing,
  });
}

const signed = us => (Math.abs(us) < LEAST_US ? "0.00" : (us > 0 ? "+" : "") + hundredths(us));
