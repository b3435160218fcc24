// Every kernel against what bounds it: those of the cube by their MACs, the others by their bytes.
const MOST_INTENSITY = 1e5;
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 }).format;

const CHARTS = [
  {
    id: "cube-roofline",
    heading: "Kernels on the cube",
    holds: kind => kind.macs > 0,
    across: { label: "MACs per byte of HBM (100K: all in L2)", format: compact, of: ({ kind }) => kind.macs / Math.max(kind.hbm, kind.macs / MOST_INTENSITY) },
    up: { label: "TMAC/s", format: compact, of: ({ kind, us }) => kind.macs / us / 1e6 },
    roofsOf: run => {
      const types = new Map(run.kinds.filter(kind => kind.macs && kind.dtype).map(({ dtype }) => [run.peaks[dtype] / 1e12, dtype]));
      const slope = run.bandwidth / 1e12;
      return [...types].map(([peak, dtype]) => ({ peak, slope, text: `The ${dtype} peak is ${number(peak)} TMAC/s, and HBM gives ${hundredths(slope)} TB/s` }));
    },
  },
  {
    id: "bytes-roofline",
    heading: "All other kernels",
    holds: kind => !kind.macs,
    across: { label: "bytes to and from global memory", format: bytes => scaled(bytes, 1000, ["B", "kB", "MB", "GB", "TB"]), of: ({ kind }) => Math.max(kind.moved, 1) },
    up: { label: "GB/s", format: compact, of: ({ kind, us }) => Math.max(kind.moved, 1) / us / 1e3 },
    roofsOf: run => {
      const shortest = largest(run.kinds, kind => -kind.cycles).cycles / run.mhz;
      const [peak, slope] = [run.bandwidth / 1e9, 1 / shortest / 1e3];
      return [{ peak, slope, text: `HBM gives ${number(peak)} GB/s, which hits in L2 can pass, and no kernel is under ${timeText(shortest)}` }];
    },
  },
];

function drawRooflines(box) {
  const charts = CHARTS.filter(chart => allKernels.some(kernel => chart.holds(kernel.kind)));
  const parts = charts.map(({ id }) => add(box, "div", { id })); // all first, so that each knows its width
  charts.forEach((chart, place) => drawRoofline(parts[place], chart));
}

function drawRoofline(box, { id, heading, holds, across, up, roofsOf }) {
  const all = allKernels.filter(kernel => holds(kernel.kind));
  const roofs = runs.filter(run => run.kinds.some(holds)).flatMap(run => roofsOf(run).map(roof => ({ run, ...roof })));
  const points = pointsOf(all.filter(matcher()), across, up);
  const listed = kernelNamed(get("dot"))?.kind;
  add(box, "h3", {}, heading);
  const near = drawScatter(box, {
    id,
    points,
    across: { ...across, log: true, values: [...all.map(across.of), ...roofs.map(({ peak, slope }) => peak / slope)] },
    up: { ...up, log: true, values: [...all.map(up.of), ...roofs.map(({ peak }) => peak)] },
    lines: (x, y) => roofs.map(({ run, peak, slope }) => {
      const start = Math.max(x.least, y.least / slope);
      return { through: [[start, start * slope], [peak / slope, peak], [x.most, peak]], dashed: run !== runs[0] };
    }),
    current: points.find(point => point.kernels[0].kind === listed),
    choose: ({ kernels: [kernel] }) => ({ ...goingTo(kernel.launch), dot: kernel.id, "near.page": null }),
  });
  for (const { run, text } of roofs) {
    const whose = run.letter && `${run.letter}, ${run === runs[0] ? "solid" : "dashed, with dark rims"}: `;
    add(box, "p", { class: "hint" }, `${whose}${text}.`);
  }
  if (near.length) drawNear(box, near.flatMap(point => point.kernels), up);
}

// Launches that repeat each other are one point.
function pointsOf(kernels, across, up) {
  const [byKind, chosen] = [new Map(), chosenKernel()];
  for (const kernel of kernels) append(byKind, kernel.kind, kernel);
  return [...byKind.values()].map(own => {
    const [kernel] = own;
    const more = own.length > 1 ? `, and ${plural(own.length - 1, "equal kernel")}` : "";
    return {
      kernels: own,
      x: across.of(kernel),
      y: up.of(kernel),
      colour: colours.get(kernel.name),
      rim: kernel.run === runs[0] ? undefined : "#111",
      mark: kernel.kind === chosen?.kind,
      about: `${title(kernel)}${more}\n${number(up.of(kernel), 1)} ${up.label}, bound by ${kernel.bound}`,
    };
  });
}

function drawNear(box, rows, up) {
  add(box, "h3", {}, `${plural(rows.length, "kernel")} at this place`);
  const columns = kernelColumns().filter(({ name }) => ["run", "µs", "kernel", "layer", "bound"].includes(name));
  columns.unshift({ name: up.label, value: up.of, format: rate => number(rate, 1) });
  drawTable(box, { id: "near", label: "Kernels at this place", rows, columns, sort: "-µs", ...choosingKernels() });
}
