// Each distinct rank's launches by stream. A long run lists the kernels of a repeated pass once, and
// they are spelt out here only where they would be seen.
const COMPUTE = "compute";
const SPELT_OUT_FROM = 60; // pixels that a repeated pass is wide

const total = memory => sum(memory, Number);
const endOf = item => item.start + item.cycles;

function layTracks(run) {
  const streams = new Set([COMPUTE, ...run.kernels.map(kernel => kernel.stream).sort()]);
  run.tracks = run.ranks.map(figures => ({ ...figures, run, passes: [], items: new Map([[COMPUTE, []]]), streams }));
  const tracks = new Map(run.tracks.map(track => [track.rank, track]));
  const put = (rank, stream, item) => append(tracks.get(rank).items, stream, item);
  const patterns = run.patterns.map(rows => patternOf(run, rows));
  for (const kernel of run.kernels.filter(own => !own.pattern)) put(kernel.rank, kernel.stream, kernel.launch);
  run.passes = run.passes.map(([rank, stream, phase, chunk, micro, start, end, repeats, host, held], index) => {
    const pass = { index, rank, phase, chunk, micro, start, cycles: end - start, pattern: patterns[repeats], host, held };
    if (stream === COMPUTE) tracks.get(rank).passes.push(pass);
    if (!pass.pattern) return pass;
    pass.pattern.passes.push(pass);
    pass.memory = held.map((bytes, kind) => bytes + pass.pattern.peak[kind]);
    for (const item of stream === COMPUTE ? [pass] : launchesOf(pass)) put(rank, stream, item);
    return pass;
  });
  for (const track of run.tracks) {
    for (const items of track.items.values()) items.sort((a, b) => a.start - b.start);
    const fullest = largest([...track.items.values()].flat(), item => total(item.memory));
    track.peak = fullest?.pattern ? largest(launchesOf(fullest), launch => total(launch.memory)) : fullest;
  }
  run.peak = largest(run.tracks.map(track => track.peak).filter(Boolean), launch => total(launch.memory));
}

function patternOf(run, rows) {
  const members = rows.map(([index, offset, lag, memory]) => ({ kernel: run.kernels[index], offset, lag, memory }));
  const pattern = { members, passes: [], sums: new Map(), peak: largest(members, own => total(own.memory)).memory };
  for (const { kernel } of members) kernel.pattern = pattern;
  return pattern;
}

function launchesOf({ pattern, start, host, micro, held }) {
  return pattern.members.map(({ kernel, offset, lag, memory }) => ({
    kernel,
    start: Math.round(Math.max(start + offset, host + lag)),
    cycles: kernel.cycles,
    micro,
    memory: held.map((bytes, kind) => bytes + memory[kind]),
  }));
}

function launchOf(kernel, micro) {
  const pass = kernel.pattern?.passes.find(own => own.micro === micro);
  return pass ? launchesOf(pass).find(launch => launch.kernel === kernel) : kernel.launch;
}

// The share of a repeated pass that `cyclesOf` its launches take. It is kept under `name`.
function shareOf(pass, name, cyclesOf) {
  const { sums } = pass.pattern;
  if (!sums.has(name)) sums.set(name, cyclesOf(launchesOf(pass)));
  return sums.get(name) / pass.cycles;
}

// The place of the first item that ends after a cycle.
function firstAfter(items, cycle) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (endOf(items[middle]) > cycle) high = middle;
    else low = middle + 1;
  }
  return low;
}

const between = (items, from, to) => items.slice(firstAfter(items, from), firstAfter(items, to) + 1);

// By stream, the launches between two cycles. A repeated pass under `least` cycles stays whole.
function itemsBetween(track, from, to, least) {
  const found = new Map([...track.streams].map(stream => [stream, []]));
  for (const [stream, items] of track.items) {
    for (const item of between(items, from, to)) {
      if (!item.pattern || item.cycles < least) found.get(stream).push(item);
      else for (const launch of launchesOf(item)) found.get(launch.kernel.stream).push(launch);
    }
  }
  return found;
}

function launchAt(track, stream, cycle) {
  return itemsBetween(track, cycle, cycle, 0).get(stream).find(launch => launch.start <= cycle && cycle < endOf(launch));
}

// The stretches in which a transfer runs and nothing computes.
function exposed(items) {
  const isTransfer = item => item.kernel && item.kernel.stream !== COMPUTE;
  const edges = items.flatMap(item => [[item.start, 1, item], [endOf(item), -1, item]]).sort((a, b) => a[0] - b[0]);
  const found = [];
  let [computing, sending, since] = [0, 0, 0];
  for (const [cycle, step, item] of edges) {
    if (sending && !computing && cycle > since) found.push({ start: since, cycles: cycle - since });
    if (isTransfer(item)) sending += step;
    else computing += step;
    since = cycle;
  }
  return found;
}

// The rank whose kernels and pipes a run's timeline shows.
function shownTrack(run) {
  const launch = chosenLaunch();
  const rank = launch && marked(launch, run)[0]?.kernel.rank;
  return run.tracks.find(track => track.rank === rank) ?? chosenTrack(run) ?? largest(run.tracks, track => track.compute);
}
