// The runs and their kernels, and what the state says of them: the filters and the choice.
const FILTERS = { phase: "phase", work: "kind of kernel", bound: "bound", layer: "layer", module: "module" };
const runs = [];
let report, PIPES, MEMORIES, colours, allKernels;

function loadRuns(loaded) {
  report = loaded;
  PIPES = Object.keys(report.pipes);
  MEMORIES = Object.keys(report.memories);
  colours = new Map(report.colours);
  runs.push(...report.runs);
  runs.forEach((run, side) => {
    run.letter = runs.length > 1 ? "AB"[side] : "";
    run.key = name => (side ? `${name}B` : name); // in the address
    run.us = run.cycles / run.mhz;
    run.kernels = run.kernels.map((row, index) => kernelOf(run, row, index));
    layTracks(run);
  });
  allKernels = runs.flatMap(run => run.kernels);
}

function kernelOf(run, [number, layer, phase, route, rank, stream, start, micro, count, memory], index) {
  const kind = run.kinds[number];
  const { name, bound, cycles } = kind;
  // The 950 runs a 2-D convolution on its 3-D kernels, so a comparison takes the two as one kind of work.
  const twins = ["Conv2D", "Conv3D"].map(own => name.replace(/Conv[23]D/, own));
  const isJoined = runs.length > 1 && twins[0] !== twins[1] && twins.every(own => colours.has(own));
  const work = isJoined ? name.replace(/Conv[23]D/, "Conv2D/3D") : name;
  colours.set(work, colours.get(name));
  const words = [`${layer}:`, ...(isJoined ? [work, ...twins] : [name]), phase, route ?? ""].join(" ").toLowerCase();
  const id = `${run.letter}${index + 1}`;
  const kernel = { run, id, index, kind, name, work, words, layer, phase, route, bound, rank, stream, micro, count, cycles };
  return Object.assign(kernel, { us: cycles / run.mhz, launch: { kernel, start, cycles, micro, memory } });
}

function kernelNamed(id) {
  const kernel = runs[id?.startsWith("B") ? 1 : 0]?.kernels[Number.parseInt(id?.replace(/^[AB]/, "")) - 1];
  return kernel?.id === id ? kernel : undefined;
}

const title = kernel => [kernel.run.letter, kernel.layer, kernel.name].filter(Boolean).join(": ");
const inModule = (layer, module) => layer === module || layer.startsWith(`${module}.`) || layer.startsWith(`${module}/`);
const chosenTrack = run => run.tracks.find(track => `${track.rank}` === get(run.key("rank")));

// Gives a test of a kernel against the search and the filters, but for those in `except`.
function matcher(...except) {
  const words = (get("search") ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const filters = Object.keys(FILTERS).filter(key => !except.includes(key) && get(key) !== null).map(key => [key, get(key)]);
  const ranks = new Map(runs.map(run => [run, chosenTrack(run)?.rank]));
  return kernel => (ranks.get(kernel.run) ?? kernel.rank) === kernel.rank
    && filters.every(([key, value]) => (key === "module" ? inModule(kernel.layer, value) : kernel[key] === value))
    && words.every(word => kernel.words.includes(word));
}

const filtering = changes => ({ ...changes, "kernels.page": null, "differences.page": null });

// Microseconds for each run, by name. They are those of the chosen rank, or else of the mean chip.
function totalsBy(kernels, nameOf) {
  const chips = runs.map(run => (chosenTrack(run) ? 1 : run.tracks.length));
  const totals = new Map();
  for (const kernel of kernels) {
    const [name, side] = [nameOf(kernel), runs.indexOf(kernel.run)];
    if (!totals.has(name)) totals.set(name, runs.map(() => 0));
    totals.get(name)[side] += kernel.us * kernel.count / chips[side];
  }
  return [...totals].sort(([, a], [, b]) => Math.max(...b) - Math.max(...a));
}

const chosenKernel = () => kernelNamed(get("kernel"));
const chosenLaunch = () => chosenKernel() && launchOf(chosenKernel(), getNumber("micro", null));

// The changes that choose a launch, or none.
function choosing(launch) {
  const { kernel } = launch ?? {};
  const micro = kernel && launch.micro !== kernel.micro ? launch.micro : null;
  const within = { core: null, instruction: null, "instructions.page": null };
  return { kernel: kernel?.id, micro, "kernels.page": null, ...within };
}

// The kernels of another run that do the same work: the same kernel if it has it, else its layer's.
function counterparts(kernel, run) {
  const inLayer = ({ kernels }) => {
    const all = kernels.filter(other => other.layer === kernel.layer && other.phase === kernel.phase);
    const { micro, rank } = all.includes(kernel) ? kernel : all.find(other => other.micro === kernel.micro) ?? all[0] ?? {};
    return all.filter(other => other.micro === micro && other.rank === rank);
  };
  const [own, theirs] = [kernel.run, run].map(side => inLayer(side).filter(other => other.work === kernel.work));
  return own.length === theirs.length ? [theirs[own.indexOf(kernel)]] : inLayer(run);
}

// The launches that a run marks for a chosen one.
const marked = (launch, run) => (run === launch.kernel.run ? [launch] : counterparts(launch.kernel, run).map(kernel => kernel.launch));

// The time of a kernel's "layer" or "phase", on its rank and in its phase and micro-batch.
function ownTime(kernel, key) {
  const own = kernel.run.kernels.filter(other => ["rank", "micro", "phase", key].every(name => other[name] === kernel[name]));
  return `${timeText(sum(own, other => other.us))} in ${plural(own.length, "kernel")}`;
}
