// Puts the views on the page, and moves through the instructions.
const MOST_LISTED = 8;
const STEP_MS = 600;

function goTo(index) {
  state.at = clamp(index, 0, instructions.length - 1);
  draw();
}

// Gives whether it moved.
function step(count) {
  const stops = instructions.filter(x => byId("flags").checked || !isFlag(x));
  const ahead = count > 0 ? stops.filter(x => x.index > state.at) : stops.filter(x => x.index < state.at).reverse();
  const target = ahead[Math.min(Math.abs(count), ahead.length) - 1];
  if (target) goTo(target.index);
  return Boolean(target);
}

function play() {
  state.timer = state.timer ? clearInterval(state.timer) : setInterval(() => step(1) || play(), STEP_MS);
  byId("play").textContent = state.timer ? "Pause" : "Play";
}

function zoom(factor) {
  state.zoom = Math.max(1, Math.min(state.zoom * factor, (lastCycle - firstCycle) / 16));
  drawTimeline();
}

function draw() {
  const held = holdings(), x = current();
  byId("slider").value = state.at;
  byId("position").textContent = `instruction ${number(data.first + state.at)}`;
  byId("now").textContent = `at cycle ${number(x.start)}`;
  history.replaceState(null, "", `#${data.first + state.at}`);
  const focused = byId("held").contains(document.activeElement);
  for (const id of ["instruction", "diagram", "pipes", "held"]) byId(id).replaceChildren();
  drawInstruction(byId("instruction"), x);
  drawDiagram(byId("diagram"), held);
  drawPipes(byId("pipes"));
  drawHeld(byId("held"), held);
  if (focused) byId("slider").focus({ preventScroll: true });
  drawTile();
  drawTimeline();
}

function drawInstruction(box, x) {
  box.style.borderColor = data.pipes[x.pipe];
  const core = data.cores.length > 1 ? `On the ${unitOf(x.core)} core, ` : "";
  add(box, "b", {}, `${core}${inWords(x)}: cycles ${number(x.start)} to ${number(x.end)}`);
  add(box, "code", {}, x.text);
  if (x.origin) add(box, "code", { class: "hint", id: "source" }, [x.origin, x.source].filter(Boolean).join(":  "));
}

function drawPipes(table) {
  for (const lane of lanes) {
    const row = add(table, "tr"), { kind, text } = doing(lane), name = add(row, "th");
    swatch(name, data.pipes[lane.pipe]);
    name.append(lane.label);
    add(row, "td", { class: kind }, text);
  }
}

function drawHeld(list, held) {
  for (const [memory, tiles] of [...held].filter(([name]) => reach.has(name))) {
    add(list, "dt", {}, memoryName(memory));
    const line = add(list, "dd", { "data-memory": memory }, tiles.length ? "" : "nothing yet");
    for (const { x, low, high } of tiles.slice(-MOST_LISTED).reverse()) {
      const what = x.tile ? x.tile.shape.join("×") : sizeText(high - low);
      const style = `border-left-color: ${data.pipes[x.pipe]}`;
      const button = add(line, "button", { style, title: x.text }, `${what} at ${low}, by ${x.name}`);
      button.disabled = x.index === undefined;
      button.onclick = () => goTo(x.index);
    }
    if (tiles.length > MOST_LISTED) line.append(`and ${tiles.length - MOST_LISTED} more`);
  }
}

// In a narrow window, the views above the timeline change their height from one instruction to the next.
function keepingInPlace(element, change) {
  const { top } = element.getBoundingClientRect();
  change();
  scrollBy(0, element.getBoundingClientRect().top - top);
}

function setUpControls() {
  byId("slider").max = instructions.length - 1;
  byId("slider").oninput = event => goTo(+event.target.value);
  byId("timeline").onclick = event => keepingInPlace(byId("timeline"), () => goTo(clicked(event).index ?? 0));
  const clicks = { back: () => step(-1), forward: () => step(1), play, "zoom-in": () => zoom(2), "zoom-out": () => zoom(0.5) };
  for (const [id, action] of Object.entries(clicks)) byId(id).onclick = action;
  const keys = {
    ArrowLeft: clicks.back,
    ArrowRight: clicks.forward,
    PageUp: () => step(-10),
    PageDown: () => step(10),
    Home: () => goTo(0),
    End: () => goTo(instructions.length),
    " ": play,
    "+": clicks["zoom-in"],
    "-": clicks["zoom-out"],
  };
  addEventListener("keydown", event => {
    const pressesItself = event.key === " " && event.target.matches("button, [type=checkbox]");
    if (!keys[event.key] || pressesItself || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  });
  addEventListener("resize", draw);
  addEventListener("hashchange", goToAddress);
}

function goToAddress() {
  const index = Number.parseInt(location.hash.slice(1)) - data.first;
  goTo(Number.isNaN(index) ? instructions.findIndex(x => !isFlag(x)) : index);
}

const coreNames = data.cores.map(({ id, unit }) => `${unit} core ${id}`).join(" and ");
document.title = byId("title").textContent = [data.layer, data.kernel].filter(Boolean).join(": ");
byId("about").textContent = [
  `Shows ${coreNames} of the kernel's ${data.allCores} on ${data.chip}${data.route ? `, route ${data.route}` : ""}.`,
  `The kernel takes ${number(data.cycles)} cycles, of which the launch is ${number(data.launch)}.`,
  data.extent,
].join(" ");
drawTerms(byId("terms"), ["GM", "L1", "L0A, L0B", "L0C", "UB", "fractal", "flag", ...Object.keys(data.pipes)]);
unpacked(data.values).arrayBuffer().then(buffer => {
  values = new Float32Array(buffer);
  if (instructions.length) {
    setUpControls();
    setUpTile();
    goToAddress();
  }
  document.body.dataset.ready = "";
});
