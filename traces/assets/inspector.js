// Why the chosen kernel takes as long as it does. It stays in view wherever the page is scrolled.
const MOST_LISTED = 100;

function drawInspector(box) {
  const kernel = state.selected;
  box.className = kernel ? "" : "idle";
  if (!kernel) return add(box, "p", { class: "hint" }, "Choose a kernel in the table, the timeline or the roofline to see why it takes as long as it does.");
  const { kind, run } = kernel;
  add(box, "button", { "aria-label": "Close" }, "✕").onclick = () => select(null);
  add(box, "h2", {}, title(kernel));
  const place = [kernel.phase, `${timeText(kernel.us)}, ${percent(kernel.us / run.us)} of the time`, kind.where && `on ${kind.where}`];
  add(box, "p", {}, place.filter(Boolean).join("; "));
  add(add(box, "p"), "b", {}, `Bound by ${kernel.bound}`).after(`: ${TERMS.get(kernel.bound) ?? "its busiest path"}.`);
  if (state.note) add(box, "pre", { id: "note" }, state.note);
  for (const other of runs.filter(other => other !== run)) drawCounterparts(box, counterparts(kernel, other), other);
  if (runs.length > 1) drawLayerChange(box, kernel);
  PIPES.forEach((pipe, index) => {
    const share = kind.busy[index] / kind.cycles;
    if (!share) return;
    const line = add(box, "p", { title: TERMS.get(pipe) });
    add(line, "b", {}, pipe).after(` is busy ${percent(share)}`);
    add(line, "i", { class: "meter", style: `width:${100 * share}%;background:${data.pipes[pipe]}` });
    if (kind.waits?.[index]) add(line, "small", {}, `waited for ${kind.waits[index]} cycles`);
  });
  for (const fact of kind.facts ?? []) add(box, "p", {}, fact);
  add(box, "p", {}, `memory in use: ${sizeText(kernel.memory)}`);
  for (const unit of ["cube", "vector"]) drawInstructions(box, kernel, unit);
}

function drawLayerChange(box, { layer, phase }) {
  const own = allKernels.filter(kernel => kernel.layer === layer && kernel.phase === phase);
  const change = ([, [a, b]]) => Math.abs(b - a);
  const totals = totalsBy(own, kernel => kernel.work).sort((x, y) => change(y) - change(x));
  const lines = totals.slice(0, 6).map(([work, times]) => `${work}: ${times.map(us => number(us, 1)).join(" → ")}`);
  add(box, "p", { class: "change" }, [`What changed${layer && " in this layer"}, A → B, µs:`, ...lines].join("\n"));
}

function drawInstructions(box, { kind, run, start }, unit) {
  const group = groupOf(kind, { unit, core: -1 });
  if (!group) return;
  const found = Object.entries(group.slices).filter(([pipe]) => pipe !== "scalar").flatMap(([pipe, slices]) => (
    Array.from({ length: slices.length / 3 }, (_, i) => [...slices.slice(3 * i, 3 * i + 3), pipe])
  ));
  const first = found.sort((a, b) => a[0] - b[0]).slice(0, MOST_LISTED);
  const list = add(box, "details");
  add(list, "summary", {}, `The first ${first.length} instructions of ${unit} core ${group.cores[0]}`);
  for (const [at, cycles, text, pipe] of first) {
    add(list, "pre", {}, `${pipe}: ${number(cycles)} cycles from ${((start + at) / run.mhz).toFixed(3)} µs\n${run.texts[text]}`);
  }
}

function drawCounterparts(box, kernels, run) {
  const time = timeText(sum(kernels, kernel => kernel.us));
  const what = kernels.length === 1 ? `${kernels[0].name} takes` : `its layer has ${kernels.length} kernels, which take`;
  const line = add(box, "p", {}, `In ${run.letter}, ${kernels.length ? `${what} ${time} ` : "nothing does this work."}`);
  if (kernels.length) add(line, "button", { "data-key": "other" }, `Go to ${run.letter}`).onclick = () => select(largest(kernels, k => k.us), "inspector");
}
