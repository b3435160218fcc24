// One rank of a run: its phases, layers and kernels, the pipes of its cores, and its memory.
const MEMORY_ROW = 56;
const CORES = ["slowest", "1", "2", "4", "all"];
const timelines = [];

function addTimeline(box, run) {
  const heading = add(box, "h3");
  view(() => {
    const rank = run.chips > 1 && `rank ${shownTrack(run).rank}`;
    heading.textContent = [run.letter && `${run.letter}: ${run.chip}`, rank].filter(Boolean).join(", ");
  });
  timelines.push(new Lanes(box, run, { label: `Timeline ${run.letter}`, rowsOf: timelineRows, onArrow: key => nextKernel(run, key) }));
}

function timelineRows(lanes) {
  const { run } = lanes;
  const track = shownTrack(run);
  const items = lanes.itemsOf(track);
  const named = ["phase", "layer"].filter(key => run.kernels.some(kernel => kernel[key]));
  return [
    ...named.map(key => stretchRow(lanes, track, items.get(COMPUTE), key)),
    ...[...track.streams].map(stream => kernelRow(lanes, track, items, stream)),
    ...seats(run).map(seat => pipeRow(lanes, track, items.get(COMPUTE), seat)),
    memoryRow(lanes, track, [...items.values()].flat()),
  ];
}

// The next kernel on the rank that the filters let through.
function nextKernel(run, key) {
  const step = { ArrowRight: 1, ArrowLeft: -1, Home: 1, End: -1 }[key];
  if (!step) return null;
  const [matches, track, chosen] = [matcher(), shownTrack(run), chosenLaunch()];
  const current = key.startsWith("Arrow") && chosen && marked(chosen, run)[0];
  const start = current ? current.start : { Home: 0, End: run.cycles }[key] ?? chosenPass(run)?.start ?? from(run) * run.mhz;
  const order = launch => step * (launch.start - start || (current ? launch.kernel.index - current.kernel.index : step));
  // Each pattern repeats, so only its passes nearest to the start are spelt out.
  const patterns = new Set(run.kernels.filter(kernel => kernel.rank === track.rank).map(kernel => kernel.pattern).filter(Boolean));
  const nearest = ({ passes }) => passes.slice(Math.max(firstAfter(passes, start) - 1, 0), firstAfter(passes, start) + 2);
  const launches = [...[...track.items.values()].flat().filter(item => item.kernel), ...[...patterns].flatMap(nearest).flatMap(launchesOf)];
  const ahead = launches.filter(launch => order(launch) > 0 && matches(launch.kernel));
  const next = ahead.sort((a, b) => step * (a.start - b.start || a.kernel.index - b.kernel.index))[0];
  return next ? goingTo(next) : {};
}

// A click chooses a launch, and puts the same work in the other run under it.
function pointing(launch, text, more = {}) {
  const { run } = launch.kernel;
  const changes = () => {
    const offset = launch.start / run.mhz - from(run);
    const startOf = own => marked(launch, own).map(({ start }) => start / own.mhz - offset)[0] ?? from(own);
    return { ...choosing(launch), ...showing(span(), startOf), ...more };
  };
  return { text, changes };
}

function launchText({ kernel, start }) {
  return `${title(kernel)}\n${timeText(kernel.us)} from ${hundredths(start / kernel.run.mhz)} µs, bound by ${kernel.bound}`;
}

function stretchRow(lanes, track, items, key) {
  const stretches = [];
  for (const item of items) {
    const { [key]: name, phase } = item.kernel ?? item;
    const last = stretches.at(-1);
    if (last?.name === name && last?.phase === phase && last?.micro === item.micro) last.cycles = endOf(item) - last.start;
    else stretches.push({ name, phase, micro: item.micro, start: item.start, cycles: item.cycles });
  }
  const colour = ({ phase }) => (key === "phase" && report.phases[phase]) || "#dcdcdc";
  return {
    label: key,
    height: ROW,
    draw: row => stretches.forEach(own => own.name && lanes.block(row, own, colour(own), own.name)),
    at: cycle => {
      const launch = launchAt(track, COMPUTE, cycle);
      const { layer, phase } = launch?.kernel ?? {};
      const name = [key === "layer" && layer, phase].filter(Boolean).join(", ");
      return launch && pointing(launch, `${name}\n${ownTime(launch.kernel, key)}`);
    },
  };
}

// For each repeated pass that stays whole, with the share of it that a stream is busy.
function coverPasses(cover, items, stream) {
  const cyclesOf = launches => sum(launches, ({ kernel }) => (kernel.stream === stream) * kernel.cycles);
  for (const pass of items.get(COMPUTE).filter(item => item.pattern)) cover(pass, shareOf(pass, stream, cyclesOf));
}

function kernelRow(lanes, track, items, stream) {
  const [matches, chosen] = [matcher(), chosenLaunch()];
  return {
    label: stream === COMPUTE ? "kernel" : `${stream} stream`,
    height: ROW,
    draw: row => {
      lanes.shade(row, "#b9c4d1", cover => coverPasses(cover, items, stream));
      for (const launch of items.get(stream).filter(item => item.kernel)) {
        lanes.block(row, launch, matches(launch.kernel) ? colours.get(launch.kernel.name) : "#f6f6f6", launch.kernel.name);
      }
      if (chosen && stream === COMPUTE) marked(chosen, lanes.run).forEach(launch => lanes.outline(launch));
    },
    at: cycle => {
      const launch = launchAt(track, stream, cycle);
      return launch && pointing(launch, launchText(launch));
    },
  };
}

// A row for each pipe of each core that is shown. Core -1 is the slowest.
function seats(run) {
  const shown = getOneOf("cores", CORES);
  const groups = run.kinds.flatMap(kind => kind.groups);
  return ["cube", "vector"].flatMap(unit => {
    const own = groups.filter(group => group.unit === unit);
    const count = Math.min(own.reduce((most, group) => Math.max(most, ...group.cores), -1) + 1, +shown || Infinity);
    const pipes = PIPES.filter(pipe => own.some(group => group.busy[pipe]));
    const cores = shown === "slowest" ? [-1] : [...Array(count).keys()];
    return cores.flatMap(core => pipes.map((pipe, place) => ({ unit, core, pipe, rule: !place, height: shown === "all" ? 12 : ROW })));
  });
}

function pipeRow(lanes, track, items, seat) {
  const { unit, core, pipe, rule, height } = seat;
  const label = `${core < 0 ? unit : `${unit} ${core}`}: ${pipe}`;
  const busy = ({ kernel }) => groupOf(kernel.kind, seat)?.busy[pipe] ?? 0;
  const draw = row => {
    const wide = [];
    lanes.shade(row, report.pipes[pipe], cover => {
      for (const item of items) {
        if (item.pattern) cover(item, shareOf(item, label, launches => sum(launches, busy)));
        else if (item.cycles < 3 * lanes.cyclesPerPixel) cover(item, busy(item) / item.cycles);
        else if (busy(item)) wide.push(...coverInstructions(cover, item, seat, 24 * lanes.cyclesPerPixel));
      }
    });
    for (const own of wide.filter(stretch => lanes.place(stretch)[1] > 0)) {
      lanes.pen.clearRect(lanes.place(own)[0], row.y + 2, 0.6, row.height - 3);
      lanes.write(row, own, "#fff", pipe === "scalar" ? "set-up and issue" : lanes.run.texts[own.text].split(" ", 1)[0]);
    }
    const [launch, instruction] = [chosenLaunch(), chosenInstruction()];
    const isHere = instruction?.pipe === pipe && launch.kernel.run === lanes.run && groupOf(launch.kernel.kind, seat) === chosenGroup();
    if (isHere) lanes.outline(chosenStretches(lanes.run)[0], row);
  };
  const at = cycle => {
    const launch = launchAt(track, COMPUTE, cycle);
    return launch && pointingAtPipe(launch, seat, cycle - launch.start, lanes.cyclesPerPixel);
  };
  return { label, height, rule, draw, at };
}

// Gives those of at least `least` cycles.
function coverInstructions(cover, { kernel: { kind }, start }, seat, least) {
  const group = groupOf(kind, seat);
  const own = instructionsOf(group, seat.pipe).map(x => ({ start: start + x.start, cycles: x.cycles, text: x.text }));
  for (const stretch of own) cover(stretch);
  const rest = restOf(kind, group, seat.pipe);
  if (rest.level > 0) cover({ start: start + rest.start, cycles: rest.cycles }, rest.level);
  return own.filter(stretch => stretch.cycles >= least);
}

function pointingAtPipe(launch, seat, cycle, slack) {
  const { kind } = launch.kernel;
  const say = (text, more) => pointing(launch, `${title(launch.kernel)}\n${text}`, more);
  const group = groupOf(kind, seat);
  if (!group) return say(`it does not use ${seat.core < 0 ? `a ${seat.unit} core` : `${seat.unit} core ${seat.core}`}`);
  const core = seat.core < 0 ? group.cores[0] : seat.core;
  const where = `${seat.unit} core ${core}, ${seat.pipe}`;
  const found = instructionsOf(group, seat.pipe).find(x => x.start <= cycle + slack && cycle < x.start + Math.max(x.cycles, slack));
  if (found) {
    const twin = group.cores[0] === core ? "" : `\n(GM offsets as on core ${group.cores[0]})`;
    return say(instructionText(launch, found, where) + twin, { core: kind.groups.indexOf(group), instruction: found.number });
  }
  const rest = restOf(kind, group, seat.pipe);
  if (rest.level > 0 && rest.start <= cycle && cycle < endOf(rest)) {
    return say(`${where}: ${percent(rest.level)} busy; these instructions are left out, to keep the file small`);
  }
  return say(`${where}: ${cycle < kind.launch ? "launching" : "idle"}`);
}

const memoryText = memory => [
  `${sizeText(total(memory))} of HBM in use`,
  ...memory.flatMap((bytes, kind) => (bytes ? [`${MEMORIES[kind]} ${sizeText(bytes)}`] : [])),
].join("\n");

// For each column of pixels, the fullest launch in it. Between two, it is the emptier of them.
function memoryColumns(lanes, items) {
  const columns = Array(Math.ceil(lanes.width)).fill(null);
  for (const item of items) {
    const [left, width] = lanes.place(item);
    const own = { item, bytes: total(item.memory) };
    for (let x = Math.floor(left); width > 0 && x < left + width; x++) {
      if (!columns[x] || own.bytes > columns[x].bytes) columns[x] = own;
    }
  }
  let last = -1;
  columns.forEach((own, x) => {
    if (own && last >= 0) columns.fill(own.bytes < columns[last].bytes ? own : columns[last], last + 1, x);
    if (own) last = x;
  });
  return columns.map(own => own?.item);
}

function memoryRow(lanes, track, items) {
  const most = lanes.run.peakMemory || 1;
  const draw = row => {
    const yOf = bytes => Math.round(row.y + row.height - (row.height - 4) * bytes / most);
    lanes.pen.fillStyle = "#555";
    lanes.pen.fillText(`to ${sizeText(lanes.run.peakMemory)}`, -lanes.gutter, row.y + 24);
    memoryColumns(lanes, items).forEach((item, x) => {
      let below = 0;
      item?.memory.forEach((bytes, kind) => {
        if (bytes) lanes.fill(report.memories[MEMORIES[kind]], x, yOf(below + bytes), 1, yOf(below) - yOf(below + bytes));
        below += bytes;
      });
    });
  };
  const at = cycle => {
    const launch = [...track.streams].map(stream => launchAt(track, stream, cycle)).find(Boolean);
    return launch && pointing(launch, `${title(launch.kernel)}\n${memoryText(launch.memory)}`);
  };
  return { label: "memory", height: MEMORY_ROW, rule: true, draw, at };
}
