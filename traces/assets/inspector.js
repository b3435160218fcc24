// Why the chosen kernel takes as long as it does. It stays in view wherever the page is scrolled.
const MOST_TENSORS = 12;

function drawInspector(box) {
  const launch = chosenLaunch();
  document.documentElement.classList.toggle("inspecting", Boolean(launch));
  if (!launch) return add(box, "p", { class: "hint" }, "Choose a kernel in a table, the timeline or the roofline to see why it takes as long as it does.");
  const { kernel } = launch;
  const { kind, run } = kernel;
  add(box, "button", { "aria-label": "Close", "data-key": "close" }, "✕").onclick = closeInspector;
  addName(box, "h2", {}, title(kernel));
  if (!matcher()(kernel)) add(box, "p", { class: "hint" }, "The search or a filter keeps it out of the table.");
  const isPeak = kernel === run.peak.kernel && launch.micro === run.peak.micro;
  if (isPeak && get("peak")) drawPeak(box, run);
  for (const line of placeLines(launch)) add(box, "p", {}, line);
  add(add(box, "p"), "b", {}, `Bound by ${kernel.bound}`).after(`: ${TERMS.get(kernel.bound) ?? "its busiest path"}.`);
  const instruction = chosenInstruction();
  if (instruction) add(box, "pre", { id: "note" }, instructionText(launch, instruction, `${groupName(chosenGroup())}, ${instruction.pipe}`));
  for (const other of runs.filter(own => own !== run)) drawCounterparts(box, counterparts(kernel, other), other);
  if (runs.length > 1) drawLayerChange(box, kernel);
  drawPipes(box, kind);
  for (const fact of kind.facts) add(box, "p", {}, fact);
  for (const key of ["layer", "phase"].filter(own => kernel[own])) add(box, "p", {}, `its ${key}: ${ownTime(kernel, key)}`);
  add(box, "p", {}, memoryText(launch.memory).replace("\n", ": ").replaceAll("\n", ", "));
}

function placeLines({ kernel, start, micro }) {
  const { kind, run } = kernel;
  const where = [
    kernel.phase,
    run.chips > 1 && `rank ${kernel.rank}`,
    kernel.stream !== COMPUTE && `${kernel.stream} stream`,
    run.passes.some(pass => pass.micro) && `micro-batch ${micro}`,
    `on ${kind.where}`,
  ];
  const repeats = kernel.count > 1 ? `; its ${number(kernel.count)} launches take` : ",";
  return [
    where.filter(Boolean).join(", "),
    `${timeText(kernel.us)} from ${hundredths(start / run.mhz)} µs${repeats} ${percent(kernel.count * kernel.us / run.us)} of the time`,
    `${plural(kind.cycles, "cycle")}, ${plural(kind.macs, "MAC")}`,
    ...(kernel.route ? [`route: ${kernel.route}`] : []),
  ];
}

function drawPeak(box, run) {
  const part = add(box, "div", { id: "at-peak", class: "change" });
  add(part, "b", {}, `The most memory is in use here: ${sizeText(run.peakMemory)}`);
  drawStack(part, MEMORIES.map((kind, place) => [kind, run.peak.memory[place]]).filter(([, bytes]) => bytes), report.memories, sizeText);
  for (const [name, kind, bytes] of run.tensors.slice(0, MOST_TENSORS)) {
    swatch(add(part, "p"), report.memories[kind]).after(`${sizeText(bytes)}, ${kind}: ${name}`);
  }
  const more = run.tensors.length - MOST_TENSORS;
  if (more > 0) add(part, "button", {}, `See the other ${number(more)}`).onclick = () => byId("tensors").querySelector(".scroll").focus();
}

function drawPipes(box, kind) {
  PIPES.forEach((pipe, index) => {
    const share = kind.busy[index] / kind.cycles;
    if (!share) return;
    const line = add(box, "p", { title: TERMS.get(pipe) });
    add(line, "b", {}, pipe).after(` is busy ${percent(share)}, ${plural(Math.round(kind.busy[index]), "cycle")}`);
    add(line, "i", { class: "meter", style: `width:${100 * share}%;background:${report.pipes[pipe]}` });
    if (kind.waits[index]) add(line, "small", {}, `cycles waited for ${kind.waits[index]}`);
  });
}

function drawLayerChange(box, { layer, phase }) {
  const own = allKernels.filter(kernel => kernel.layer === layer && kernel.phase === phase);
  const gap = ([, [a, b]]) => Math.abs(b - a);
  const totals = totalsBy(own, kernel => kernel.work).sort((x, y) => gap(y) - gap(x));
  const lines = totals.slice(0, 6).map(([work, times]) => `${work}: ${times.map(us => number(us, 1)).join(" → ")}`);
  add(box, "p", { class: "change" }, [`What changed${layer && " in this layer"}, A → B, µs:`, ...lines].join("\n"));
}

function drawCounterparts(box, kernels, run) {
  const time = timeText(sum(kernels, kernel => kernel.us));
  const what = kernels.length === 1 ? `${kernels[0].name} takes` : `its layer has ${kernels.length} kernels, which take`;
  const line = add(box, "p", {}, `In ${run.letter}, ${kernels.length ? `${what} ${time} ` : "nothing does this work."}`);
  if (kernels.length) add(line, "button", { "data-key": "other" }, `Go to ${run.letter}`).onclick = () => change(goingTo(largest(kernels, k => k.us).launch));
}

// The table stays on its page, and the keyboard where it was in the page.
function closeInspector() {
  if (byId("inspector").contains(document.activeElement)) focusedLast()?.focus({ preventScroll: true });
  const { page } = byId("kernels").querySelector(".scroll").dataset;
  change({ ...choosing(null), peak: null, dot: null, "kernels.page": page > 1 ? page : null });
}
