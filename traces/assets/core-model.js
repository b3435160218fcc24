// The instructions in the order in which they start, and what the core is doing at each.
const { instructions } = data;
const state = { at: 0, zoom: 1, cell: null, timer: null };
let values = new Float32Array();

instructions.forEach((x, index) => Object.assign(x, { index }));
const current = () => instructions[state.at];
const isFlag = x => x.name.endsWith("_flag") || x.awaits !== "";
const unitOf = core => data.cores.find(({ id }) => id === core).unit;
const memoryName = memory => (memory === "bias table" ? "Bias" : memory.toUpperCase());

// A lane is one pipe of one core. It also has what began before the window and runs on into it.
const unfinished = data.before.filter(x => x.end > instructions[0].start);
const lanes = data.cores.flatMap(({ id, unit }) =>
  Object.keys(data.pipes)
    .map(pipe => ({
      core: id,
      pipe,
      label: data.cores.length > 1 ? `${unit} core: ${pipe}` : pipe,
      own: [...unfinished, ...instructions].filter(x => x.core === id && x.pipe === pipe),
    }))
    .filter(lane => lane.own.length));

// What a lane does at the cycle in which the current instruction starts.
function doing(lane) {
  const now = current().start;
  const isCurrent = lane.core === current().core && lane.pipe === current().pipe;
  const x = isCurrent ? current() : lane.own.find(({ start, end }) => start <= now && now < end);
  if (x?.awaits && x.end > x.start) return { x, kind: "waits", text: `waits for ${x.awaits}, until ${number(x.end)}` };
  if (x) return { x, kind: "busy", text: `${x.name}, until ${number(x.end)}` };
  const next = lane.own.find(({ start }) => start > now);
  if (!next || lane.pipe === "scalar") return { kind: "idle", text: "idle" };
  return { kind: "waits", text: `waits for scalar to issue ${next.name}` };
}

// By buffer: the writes that no later one has covered, the oldest first.
function holdings() {
  const held = new Map(Object.keys(data.buffers).map(name => [name, []]));
  for (const x of [...data.before, ...instructions.slice(0, state.at + 1)]) {
    for (const [memory, , low, high] of x.writes) {
      const left = held.get(memory)?.filter(old => old.low < low || old.high > high);
      if (left) held.set(memory, [...left, { x, low, high }]);
    }
  }
  return held;
}

// The highest byte of each buffer that the page shows in use.
const reach = new Map();
for (const [memory, , , high] of [...data.before, ...instructions].flatMap(x => x.writes)) {
  reach.set(memory, Math.max(reach.get(memory) ?? 0, high));
}

function inWords(x) {
  const place = ([memory, name]) => (memory === "gm" ? `${name} in GM` : memoryName(memory));
  const [from, to] = [x.reads, x.writes].map(spans => [...new Set(spans.map(place))].join(" and "));
  if (x.awaits) return `${x.pipe} waits for ${x.awaits}`;
  if (isFlag(x)) return `${x.pipe} signals that its work so far is done`;
  return [x.pipe, [from && `reads ${from}`, to && `writes ${to}`].filter(Boolean).join(", and ")].join(" ");
}
