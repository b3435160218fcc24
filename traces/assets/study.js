// A sweep or a plan: its front, its points, and two of them, A and B, side by side.
const MOST_DRAWN = 5000; // points in a plot; those on the front and the fastest come first
const ON_FRONT = "#d55e00";
const BEHIND = "#b9c4d1";
const FIGURES = {
  time_us: { name: "time", format: timeText, units: [1000, "µs", "ms", "s"] },
  energy_j: { name: "energy", format: energyText, units: [1000, "nJ", "µJ", "mJ", "J", "kJ", "MJ"], least: 1e-9 },
  area_mm2: { name: "area", format: mm2 => `${number(mm2)} mm²`, units: [Infinity, "mm²"] },
  power_w: { name: "power", format: watts => `${number(watts)} W` },
  tokens_per_s: { name: "tokens/s", format: rateText },
  mfu: { name: "MFU", format: share => percent(share, 1) },
  peak_hbm_bytes: { name: "peak memory", format: sizeText, units: [1024, "B", "KiB", "MiB", "GiB"] },
  skipped_us: { name: "stand-ins", format: timeText },
};
const GROUPINGS = { kernel: "kind of kernel" };
let study, ranked;

const pointName = point => study.keys.map((key, place) => `${key}=${point.labels[place]}`).join(" ") || "the chip as it is";
const choosingPoint = point => ({ [getOneOf("sets", ["b", "a"])]: point.number, "differences.page": null });

// At first, B is the fastest point, or the last if all fail, and A the first of the others.
function pair() {
  const best = ranked[0] ?? study.points.at(-1);
  const b = study.points[getNumber("b", 0) - 1] ?? best;
  const others = study.points.filter(point => point !== best);
  const a = study.points[getNumber("a", 0) - 1] ?? others.find(point => point.figures.time_us !== null) ?? others[0] ?? b;
  return { a, b };
}

function drawTotals(box) {
  add(box, "h1", {}, study.title);
  const [best] = ranked;
  const failed = study.points.length - ranked.length;
  drawFigures(box, [
    [number(study.points.length), study.points.length === 1 ? "point" : "points"],
    [number(sum(ranked, point => point.is_on_front)), "on the front"],
    ...(failed ? [[number(failed), "failed, or past a limit"]] : []),
    ...(best ? [[timeText(best.figures.time_us), `the fastest: ${pointName(best)}`]] : []),
  ]);
}

function axisOf(key, points) {
  const { name, units: [step, ...units], least = 1 } = FIGURES[key]; // `least` is the size of the first unit
  const values = points.map(point => point.figures[key] / least);
  const power = clamp(Math.floor(Math.log(largest(values, Number)) / Math.log(step)) || 0, 0, units.length - 1);
  const of = point => point.figures[key] / least / step ** power;
  return { label: `${name}, ${units[power]}`, of, values: points.map(of), format: value => value.toLocaleString("en-US", { maximumSignificantDigits: 5 }) };
}

function drawFront(box) {
  if (!ranked.length) return add(box, "p", { class: "hint" }, "No point could be timed within the limits.");
  const chosen = pair();
  const first = [...ranked].sort((x, y) => y.is_on_front - x.is_on_front).slice(0, MOST_DRAWN);
  const drawn = [...new Set([...first.reverse(), ...Object.values(chosen).filter(point => !point.error)])];
  const parts = study.against.map(key => add(box, "div", { id: `against-${key}` })); // all first, so that each knows its width
  study.against.forEach((key, place) => {
    const [across, up] = [key, "time_us"].map(own => axisOf(own, drawn));
    const points = drawn.map(point => ({
      point,
      x: across.of(point),
      y: up.of(point),
      colour: point.is_on_front ? ON_FRONT : BEHIND,
      mark: ["a", "b"].filter(side => chosen[side] === point).join(", ").toUpperCase() || false,
      about: `${pointName(point)}\n${["time_us", key].map(own => FIGURES[own].format(point.figures[own])).join(", ")}`,
    }));
    const current = points.find(({ point }) => point === chosen[getOneOf("sets", ["b", "a"])]);
    drawScatter(parts[place], { id: key, points, across, up, current, choose: ({ point }) => ({ ...choosingPoint(point), "points.page": null }) });
  });
  drawLegend(parts[0], [["on the front", ON_FRONT], ["behind it", BEHIND]]);
  if (ranked.length > MOST_DRAWN) add(parts[0], "p", { class: "hint" }, `Only ${number(MOST_DRAWN)} points are drawn; the table has all.`);
}

function drawSides(box) {
  const { a, b } = pair();
  drawToggles(box, "sets", [["b", "Choose B"], ["a", "Choose A"]], { "points.page": null });
  add(box, "button", { "data-key": "swap" }, "Swap A and B").onclick = () => change({ a: b.number, b: a.number });
}

// Sizes and rates sort by their amounts, whatever their units.
function amountOf(label) {
  const [, digits, prefix, binary] = /^(\d+(?:\.\d+)?(?:e[+-]?\d+)?) ?([kKMGT]?)(i?)(?:B(?:\/s)?)?$/.exec(label) ?? [];
  return digits === undefined ? null : digits * (binary ? 1024 : 1000) ** (prefix ? "KMGT".indexOf(prefix.toUpperCase()) + 1 : 0);
}

function keyColumn(name, place) {
  const column = { name, value: point => point.labels[place] };
  const isNumeric = study.points.every(point => amountOf(point.labels[place]) !== null);
  return isNumeric ? { ...column, rank: point => amountOf(point.labels[place]), format: String, rises: true } : { ...column, long: true };
}

function drawPoints(box) {
  const chosen = pair();
  const current = chosen[getOneOf("sets", ["b", "a"])];
  const figures = Object.keys(study.points[0].figures).map(key => ({ ...FIGURES[key], value: point => point.figures[key], rises: true }));
  drawTable(box, {
    id: "points",
    label: "Points",
    rows: study.points,
    sort: "time",
    columns: [
      { name: "#", value: point => point.number, format: String, rises: true },
      { name: "is", value: point => ["a", "b"].filter(side => chosen[side] === point).join(", ").toUpperCase() || null },
      ...study.keys.map(keyColumn),
      ...figures,
      { name: "front", value: point => (point.is_on_front ? "yes" : null) },
      ...(ranked.length < study.points.length ? [{ name: "error", value: point => point.error, long: true }] : []),
    ],
    isChosen: point => point === current,
    choose: choosingPoint,
  });
}

function drawSettings(box) {
  const { a, b } = pair();
  const [ofA, ofB] = [a, b].map(point => new Map([...study.keys.map((key, place) => [key, point.labels[place]]), ...point.settings]));
  const keys = [...ofA.keys()].filter(key => ofB.has(key) && ofA.get(key) !== ofB.get(key));
  const figures = Object.keys(a.figures).map(key => {
    const [x, y] = [a, b].map(point => point.figures[key]);
    const text = value => (value === null ? "" : FIGURES[key].format(value));
    return [FIGURES[key].name, text(x), text(y) + (x && y ? ` (${hundredths(y / x)}\u00a0×)` : "")];
  });
  const errors = a.error || b.error ? [["error", a.error ?? "", b.error ?? ""]] : [];
  drawPairs(box, "", [["point", a.number, b.number], ...figures, ...errors]);
  if (keys.length) drawPairs(box, "key", keys.map(key => [key, ofA.get(key), ofB.get(key)]));
}

function drawMoved(box) {
  const { a, b } = pair();
  const lacking = [a, b].find(point => !point.totals.length);
  if (lacking) {
    const why = lacking.figures.time_us === null ? "was not timed" : "has no totals here, to keep the file small; the sweep's tables have them";
    return add(box, "p", { class: "hint" }, `Point ${lacking.number} ${why}.`);
  }
  const rowsBy = key => () => {
    const [ofA, ofB] = [a, b].map(point => new Map(new Map(point.totals).get(key)));
    return [...new Set([...ofA.keys(), ...ofB.keys()])].map(name => ({ name, a: ofA.get(name) ?? 0, b: ofB.get(name) ?? 0 }));
  };
  const named = a.totals.filter(([, times]) => times.some(([name]) => name));
  if (named.length) drawDifferences(box, new Map(named.map(([key]) => [GROUPINGS[key] ?? key, rowsBy(key)])));
}

function drawLeftOut(box) {
  const rows = study.left_out.map((row, place) => [place + 1, ...row]);
  const columns = ["#", "way", "reason", "why"].map((name, place) => ({ name, value: row => row[place], long: place % 2 === 1 }));
  Object.assign(columns[0], { format: String, rises: true });
  drawTable(box, { id: "left-out", label: "Left out", rows, columns, sort: "#" });
}

startPage(loaded => {
  study = loaded;
  study.points.forEach((point, place) => { point.number = place + 1; });
  ranked = study.points.filter(point => !point.error).sort((x, y) => x.figures.time_us - y.figures.time_us);
  document.title = `${study.title}: npusim`;
  drawTotals(byId("summary"));
  for (const note of study.notes) add(byId("notes"), "p", { class: "hint" }, note);
  boxView("front", drawFront);
  byId("pair").hidden = !study.points.length;
  const ofPoints = { sides: drawSides, points: drawPoints, settings: drawSettings, differences: drawMoved };
  for (const [id, draw] of study.points.length ? Object.entries(ofPoints) : []) boxView(id, draw);
  byId("rest").hidden = !study.left_out.length;
  if (study.left_out.length) boxView("left-out", drawLeftOut);
});
