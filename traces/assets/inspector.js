// Why the chosen kernel takes as long as it does. It stays in view wherever the page is scrolled.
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
  if (state.note) add(box, "pre", {}, state.note);
  for (const other of runs.filter(other => other !== run)) drawCounterparts(box, counterparts(kernel, other), other);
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
}

function drawCounterparts(box, kernels, run) {
  const time = timeText(sum(kernels, kernel => kernel.us));
  const what = kernels.length === 1 ? `${kernels[0].name} takes` : `its layer has ${kernels.length} kernels, which take`;
  const line = add(box, "p", {}, `In ${run.letter}, ${kernels.length ? `${what} ${time} ` : "nothing does this work."}`);
  if (kernels.length) add(line, "button", { "data-key": "other" }, `Go to ${run.letter}`).onclick = () => select(largest(kernels, k => k.us), "inspector");
}
