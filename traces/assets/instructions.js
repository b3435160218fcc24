// The instructions of a kernel's cores. Equivalent cores form a group, which lists those of its first.

// Core -1 is the slowest of its unit.
function groupOf(kind, { unit, core }) {
  if (!kind.seats) {
    kind.seats = { cube: [], vector: [] };
    for (const group of kind.groups) {
      const own = kind.seats[group.unit];
      for (const place of group.cores) own[place + 1] = group;
      if (!own[0] || group.end > own[0].end) own[0] = group;
    }
  }
  return kind.seats[unit][core + 1];
}

// Those of one pipe, or all in the order in which they start.
function instructionsOf(group, pipe) {
  if (!group.all) {
    group.byPipe = new Map(Object.entries(group.slices).map(([name, flat]) => [
      name,
      Array.from({ length: flat.length / 3 }, (_, n) => ({ pipe: name, start: flat[3 * n], cycles: flat[3 * n + 1], text: flat[3 * n + 2] })),
    ]));
    group.all = [...group.byPipe.values()].flat().sort((a, b) => a.start - b.start);
    group.all.forEach((instruction, place) => { instruction.number = place + 1; });
  }
  return pipe ? group.byPipe.get(pipe) ?? [] : group.all;
}

// What the file leaves out of a pipe's instructions: its stretch, and how busy the pipe is in it.
function restOf(kind, group, pipe) {
  const listed = instructionsOf(group, pipe);
  const start = listed.length ? endOf(listed.at(-1)) : kind.launch;
  const cycles = Math.max(group.end - start, 1);
  return { start, cycles, level: ((group.busy[pipe] ?? 0) - sum(listed, x => x.cycles)) / cycles };
}

function chosenGroup() {
  const kind = chosenKernel()?.kind;
  return kind && (kind.groups[getNumber("core", -1)] ?? groupOf(kind, { unit: "cube", core: -1 }) ?? groupOf(kind, { unit: "vector", core: -1 }));
}

const chosenInstruction = () => chosenGroup() && instructionsOf(chosenGroup())[getNumber("instruction", 0) - 1];

function instructionText({ kernel: { run }, start }, x, where) {
  return `${where}: ${plural(x.cycles, "cycle")} from ${((start + x.start) / run.mhz).toFixed(3)} µs\n${run.texts[x.text]}`;
}

const groupName = ({ unit, cores }) => `${unit} core ${cores[0]}${cores.length > 1 ? ` and ${cores.length - 1} like it` : ""}`;

function drawInstructions(box) {
  const [launch, group, chosen] = [chosenLaunch(), chosenGroup(), chosenInstruction()];
  if (!group) return add(box, "p", { class: "hint" }, launch ? "This kernel runs on no core." : "Choose a kernel to list its instructions.");
  const { kind, run } = launch.kernel;
  const controls = add(box, "p", { class: "controls" });
  const menu = add(add(controls, "label", {}, `${kind.name} on `), "select", { "data-key": "core" });
  kind.groups.forEach((own, place) => add(menu, "option", { value: place }, groupName(own)));
  menu.value = kind.groups.indexOf(group);
  menu.onchange = () => change({ core: menu.value, instruction: null, "instructions.page": null });
  if (PIPES.some(pipe => restOf(kind, group, pipe).level > 0)) add(controls, "small", {}, "The last ones are left out, to keep the file small.");
  drawTable(box, {
    id: "instructions",
    label: "Instructions",
    rows: instructionsOf(group),
    sort: "#",
    columns: [
      { name: "#", value: x => x.number, format: String, rises: true },
      { name: "pipe", value: x => x.pipe, colour: pipe => report.pipes[pipe] },
      { name: "from cycle", value: x => x.start, format: number, rises: true },
      { name: "cycles", value: x => x.cycles, format: number },
      { name: "instruction", value: x => run.texts[x.text], long: true },
    ],
    isChosen: x => x === chosen,
    choose: x => ({ instruction: x.number, ...framing(own => (own === run ? [{ start: launch.start + x.start, cycles: x.cycles }] : []), 8) }),
  });
}
