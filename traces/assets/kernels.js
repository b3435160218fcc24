// The table of kernels, and a comparison's differences. Both follow the search and the filters.

function kernelColumns() {
  const ifAny = (test, column) => (allKernels.some(test) ? [column] : []);
  const named = (key, more) => ifAny(k => k[key], { name: key, value: k => k[key], ...more });
  return [
    ...(runs.length > 1 ? [{ name: "run", value: k => k.run.letter }] : []),
    { name: "#", value: k => k.index + 1, format: String, rises: true },
    { name: "µs", value: k => k.us, format: hundredths },
    ...ifAny(k => k.count > 1, { name: "count", value: k => k.count, format: number }),
    { name: "kernel", value: k => k.name, colour: name => colours.get(name), long: true },
    ...named("layer", { long: true }),
    { name: "bound", value: k => k.bound },
    ...named("phase"),
    ...named("route"),
    ...named("rank", { format: String, rises: true }),
    ...ifAny(k => k.stream !== COMPUTE, { name: "stream", value: k => k.stream }),
    ...ifAny(k => k.micro, { name: "micro-batch", value: k => k.micro, format: String, rises: true }),
    ...PIPES.map((name, pipe) => ({ name, value: k => k.kind.busy[pipe] / k.cycles, format: percent })),
    { name: "cores", value: k => k.kind.cores, format: number },
    { name: "L2 hits", value: k => k.kind.hits, format: percent },
    { name: "padding", value: k => k.kind.padding, format: percent },
    { name: "energy", value: k => k.kind.joules, format: energyText },
    { name: "memory", value: k => total(k.launch.memory), format: sizeText },
  ];
}

// What a table of kernels needs for its rows to be chosen.
function choosingKernels() {
  const chosen = chosenKernel();
  return { isChosen: kernel => kernel === chosen, choose: kernel => goingTo(kernel.launch) };
}

function drawKernels(box) {
  const rows = allKernels.filter(matcher());
  drawTable(box, { id: "kernels", label: "Kernels", rows, columns: kernelColumns(), sort: "-µs", ...choosingKernels() });
}

function matchedText() {
  const rows = allKernels.filter(matcher());
  const times = totalsBy(rows, () => "")[0]?.[1];
  return runs.map((run, side) => {
    const count = sum(rows, kernel => (kernel.run === run) * kernel.count);
    const us = times?.[side] ?? 0;
    const whose = run.tracks.length > 1 && !chosenTrack(run) ? " on the mean chip" : "";
    return `${run.letter && `${run.letter}: `}${plural(count, "kernel")} in ${timeText(us)}${whose}, ${percent(us / run.us || 0)} of the time`;
  }).join("; ");
}

function drawComparison(box) {
  const inPhase = (name, { phase }) => (phase ? `${name} (${phase})` : name);
  const names = new Map([
    ["layer", kernel => inPhase(kernel.layer, kernel)],
    ["kind of kernel", kernel => kernel.work],
    ["kernel", kernel => inPhase(`${kernel.layer}: ${kernel.work}`, kernel)],
  ].filter(([by]) => by === "kind of kernel" || allKernels.some(kernel => kernel.layer)));
  const kernels = allKernels.filter(matcher());
  const rowsBy = nameOf => () => totalsBy(kernels, nameOf).map(([name, [a, b]]) => ({ name, a, b }));
  const nameOf = names.get(getOneOf("by", [...names.keys()]));
  const chosen = chosenKernel() && nameOf(chosenKernel());
  drawDifferences(box, new Map([...names].map(([by, own]) => [by, rowsBy(own)])), {
    isChosen: row => row.name === chosen,
    // The longest kernel of the run in which the row takes longer.
    choose: ({ name, a, b }) => {
      const own = kernels.filter(kernel => kernel.run === runs[+(b > a)] && nameOf(kernel) === name);
      return goingTo(largest(own, kernel => kernel.us).launch);
    },
  });
}
