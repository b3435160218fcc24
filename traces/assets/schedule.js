// Many chips or micro-batches: each distinct rank's passes, its streams, and the transfers that nothing hides.
const PASS_COLOURS = { forward: "#9cc3ea", backward: "#f3bd8b" };
const OTHER_WORK = "#a9d4a0";
const HIDDEN = "#7a68b8";
const THIN = 11;
const NUMBERED_FROM = 19; // pixels that a pass is wide
const schedules = [];

const hasSchedule = run => run.chips > 1 || run.passes.some(pass => pass.micro);
const chosenPass = run => run.passes[getNumber(run.key("pass"), -1)];
const passName = pass => `${pass.phase} pass of micro-batch ${pass.micro}`;

function addSchedule(box, run) {
  if (run.letter) add(box, "h3", {}, `${run.letter}: ${run.chip}`);
  const legend = { ...PASS_COLOURS, "other kernels": OTHER_WORK, transfer: HIDDEN, "not hidden": report.times.communication, "idle, or bubble": "#fff" };
  drawLegend(box, Object.entries(legend));
  const rowsOf = lanes => run.tracks.flatMap(track => rankRows(lanes, track));
  schedules.push(new Lanes(box, run, { label: `Schedule ${run.letter}`, rowsOf, onArrow: key => nextPass(run, key) }));
  const about = add(box, "p", { class: "pass", "aria-live": "polite" });
  view(() => { about.textContent = chosenPass(run) ? passText(run, chosenPass(run)) : ""; });
  const notes = [
    run.chips > run.tracks.length && `Each rank stands for the ${number(run.chips / run.tracks.length)} chips of its stage.`,
    run.passesLeftOut && `The last ${number(run.passesLeftOut)} passes and sends are left out, to keep the file small.`,
  ];
  add(box, "p", { class: "hint" }, notes.filter(Boolean).join(" "));
  const id = run.key("ranks");
  add(box, "div", { id });
  boxView(id, own => drawRanks(own, run));
}

function passText(run, pass) {
  const chunk = run.passes.some(other => other.chunk >= run.tracks.length) ? `, chunk ${pass.chunk}` : "";
  return `rank ${pass.rank}, ${passName(pass)}${chunk}: ${timeText(pass.cycles / run.mhz)} from ${timeText(pass.start / run.mhz)}`;
}

const choosingRank = (run, rank, pass) => filtering({ ...choosing(null), [run.key("rank")]: run.tracks.length > 1 ? rank : null, [run.key("pass")]: pass?.index });
const goingToPass = (run, pass) => ({ ...choosingRank(run, pass.rank, pass), ...framing(own => (own === run ? [pass] : []), 3) });

// Left and right go along a rank. Up and down follow a micro-batch from rank to rank.
function nextPass(run, key) {
  const along = { ArrowLeft: -1, ArrowRight: 1 }[key];
  const across = { ArrowUp: -1, ArrowDown: 1 }[key];
  if (!along && !across) return null;
  const current = chosenPass(run);
  if (!current) return shownTrack(run).passes.length ? goingToPass(run, shownTrack(run).passes[0]) : {};
  const place = run.tracks.findIndex(track => track.rank === current.rank);
  const { passes = [] } = run.tracks[place + (across ?? 0)] ?? {};
  const isSame = pass => pass.micro === current.micro && pass.phase === current.phase && pass.chunk === current.chunk + across;
  const next = along ? passes[passes.indexOf(current) + along] : passes.find(isSame);
  return next ? goingToPass(run, next) : {};
}

function rankRows(lanes, track) {
  const items = lanes.itemsOf(track);
  const streams = [...track.streams].filter(stream => stream !== COMPUTE);
  return [
    passRow(lanes, track, items.get(COMPUTE)),
    ...streams.map(stream => transferRow(lanes, track, items, stream)),
    ...(streams.length ? [exposedRow(lanes, track, [...items.values()].flat())] : []),
  ];
}

function passRow(lanes, track, items) {
  const { run } = lanes;
  const draw = row => {
    const passAt = cycle => between(track.passes, cycle, cycle).some(pass => pass.start <= cycle + 1);
    lanes.shade(row, OTHER_WORK, cover => items.forEach(item => item.kernel && !passAt(item.start + 1) && cover(item)));
    for (const pass of between(track.passes, lanes.cycleAt(0), lanes.cycleAt(lanes.width))) {
      const names = pass.cycles >= NUMBERED_FROM * lanes.cyclesPerPixel ? [`${pass.phase} ${pass.micro}`, `${pass.micro}`] : [];
      lanes.block(row, pass, PASS_COLOURS[pass.phase], ...names);
    }
    if (chosenPass(run)?.rank === track.rank) lanes.outline(chosenPass(run), row);
    if (chosenKernel()?.run === run && chosenKernel().rank === track.rank) lanes.outline(chosenLaunch(), row);
  };
  const at = cycle => {
    const pass = between(track.passes, cycle, cycle).find(own => own.start <= cycle);
    if (pass) return { text: passText(run, pass), changes: () => goingToPass(run, pass) };
    return pointingAtLaunch(launchAt(track, COMPUTE, cycle)) ?? { text: `rank ${track.rank} computes nothing here` };
  };
  return { label: `rank ${track.rank}`, height: ROW + 3, rule: true, draw, at };
}

function pointingAtLaunch(launch) {
  if (!launch) return undefined;
  const { run, rank } = launch.kernel;
  return { text: launchText(launch), changes: () => ({ ...choosingRank(run, rank), ...goingTo(launch) }) };
}

function transferRow(lanes, track, items, stream) {
  const draw = row => lanes.shade(row, HIDDEN, cover => {
    items.get(stream).forEach(launch => cover(launch));
    coverPasses(cover, items, stream);
  });
  return { label: `   ${stream}`, height: THIN, draw, at: cycle => pointingAtLaunch(launchAt(track, stream, cycle)) };
}

function exposedRow(lanes, track, items) {
  const cyclesOf = launches => sum(exposed(launches), stretch => stretch.cycles);
  const draw = row => lanes.shade(row, report.times.communication, cover => {
    exposed(items).forEach(stretch => cover(stretch));
    for (const pass of items.filter(item => item.pattern)) cover(pass, shareOf(pass, "not hidden", cyclesOf));
  });
  const at = cycle => {
    const launch = [...track.streams].map(stream => launchAt(track, stream, cycle)).find(Boolean);
    return launch?.kernel.stream !== COMPUTE && pointingAtLaunch(launch);
  };
  return { label: "   not hidden", height: THIN + 2, draw, at };
}

function drawRanks(box, run) {
  const time = us => `${timeText(us)} (${percent(us / run.us || 0)})`;
  const chosen = chosenTrack(run);
  drawTable(box, {
    id: run.key("ranks"),
    label: "Ranks",
    rows: run.tracks,
    sort: "rank",
    columns: [
      { name: "rank", value: track => track.rank, format: String, rises: true },
      ...Object.keys(report.times).map(name => ({ name, value: track => track[name], format: time })),
      { name: "peak memory", value: track => total(track.peak?.memory ?? []), format: sizeText },
    ],
    ...(run.tracks.length > 1 && { isChosen: track => track === chosen, choose: track => choosingRank(run, track.rank) }),
  });
}
