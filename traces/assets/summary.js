// The first screen: what ran, its totals, and what holds the memory.

function drawSummary(box, run) {
  const [first] = runs;
  const chips = run.chips > 1 ? `${number(run.chips)} × ` : "";
  add(box, "h1", {}, `${run.letter && `${run.letter}: `}${run.what} on ${chips}${run.chip}`);
  if (run.inputs && (run === first || run.inputs !== first.inputs)) add(box, "p", { class: "hint" }, run.inputs);
  drawFigures(box, figuresOf(run));
  const stacks = add(box, "div", { class: "columns" });
  drawStack(add(stacks, "div", { class: "breakdown" }), Object.entries(run.breakdown), report.times, us => `${timeText(us)} (${percent(us / run.us || 0)})`);
  const kinds = MEMORIES.map(kind => [kind, sum(run.tensors, ([, own, bytes]) => (own === kind) * bytes)]);
  drawStack(add(stacks, "div", { class: "memory" }), kinds.filter(([, bytes]) => bytes), report.memories, sizeText);
  const skipped = run.skipped.map(([name, count]) => `${name} ×${count}`).join(", ");
  const lead = run.skippedUs ? `Stand-ins take ${timeText(run.skippedUs)} for ops that are not simulated` : "Not simulated, and left out of the time";
  if (skipped) add(box, "p", { class: "hint" }, `${lead}: ${skipped}`);
  add(box, "p", { class: "hint" }, run.host);
}

function figuresOf(run) {
  const [first] = runs;
  const seconds = run.us / 1e6 || 1;
  const relative = key => (run !== first && first[key] ? `, ${hundredths(run[key] / first[key])} × A's` : "");
  const hbmBytes = sum(run.kernels, kernel => kernel.count * kernel.kind.hbm) / run.tracks.length;
  const { generation, share, error } = run.trust;
  return [
    [timeText(run.us), `time${relative("us")}`],
    ...["tokens", "samples"].filter(unit => run[unit] !== null).map(unit => [rateText(run[unit]), `${unit}/s`]),
    [percent(run.mfu, 1), "MFU"],
    [percent(hbmBytes / seconds / run.bandwidth), "HBM's bandwidth"],
    [sizeText(run.peakMemory), `peak memory, of ${sizeText(run.usable)}`],
    [energyText(run.joules), `energy, at ${number(run.joules / seconds)} W${relative("joules")}`],
    [number(run.count), run.count === 1 ? "kernel" : "kernels"],
    [percent(share), `checked on the ${generation}${share ? `, ${percent(error)} off` : ""}`],
  ];
}

// One bar of parts, each a name and an amount, above its legend.
function drawStack(box, parts, palette, format) {
  const bar = add(box, "div", { class: "stack" });
  const legend = add(box, "p", { class: "legend" });
  const whole = sum(parts, ([, amount]) => amount) || 1;
  for (const [name, amount] of parts) {
    add(bar, "i", { style: `width:${100 * amount / whole}%;background:${palette[name]}` });
    swatch(add(legend, "span", { title: TERMS.get(name) ?? "" }), palette[name]).after(`${name} ${format(amount)}`);
  }
}

function drawTensors(box) {
  const rows = runs.flatMap(run => run.tensors.map(([name, kind, bytes, layer]) => ({ run, name, kind, bytes, layer })));
  drawTable(box, {
    id: "tensors",
    label: "The tensors at the peak",
    rows,
    sort: "-size",
    ifEmpty: "No tensor is held.",
    columns: [
      ...(runs.length > 1 ? [{ name: "run", value: row => row.run.letter }] : []),
      { name: "tensor", value: row => row.name, long: true },
      { name: "size", value: row => row.bytes, format: sizeText },
      { name: "share", value: row => row.bytes / row.run.peakMemory, format: percent },
      { name: "kind", value: row => row.kind, colour: kind => report.memories[kind] },
      { name: "layer", value: row => row.layer, long: true },
    ],
  });
}
