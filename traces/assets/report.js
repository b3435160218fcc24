// Puts the report's views on the page.
let lastInMain = null;

// Views are drawn anew, so an element is found again by its key.
function focusedLast() {
  const key = lastInMain?.dataset.key;
  return key ? [...document.querySelectorAll("main [data-key]")].find(element => element.dataset.key === key) : lastInMain;
}

function addViews() {
  for (const run of runs) drawSummary(add(byId("summaries"), "div"), run);
  drawTerms(byId("terms"), TERMS.keys());
  boxView("inspector", drawInspector); // first, as it takes room from the others
  boxView("tensors", drawTensors);
  boxView("breakdown", drawBreakdown);
  boxView("filters", drawFilters);
  boxView("kernels", drawKernels);
  boxView("instructions", drawInstructions);
  boxView("roofline", drawRooflines);
  view(() => { byId("matched").textContent = matchedText(); });
  view(() => { byId("range").textContent = rangeText(); });
  view(() => { byId("search").value = get("search") ?? ""; });
  view(() => { byId("cores").value = getOneOf("cores", CORES); });
  byId("schedule").hidden = !runs.some(hasSchedule);
  for (const run of runs.filter(hasSchedule)) addSchedule(byId("schedules"), run);
  for (const run of runs) addTimeline(byId("timelines"), run);
  if (runs.length < 2) return;
  byId("comparison").hidden = false;
  byId("bars-hint").append(" Times go from A to B, in µs.");
  byId("keys").open = report.keys.length <= 6;
  byId("keys").firstChild.textContent = `${plural(report.keys.length, "chip key")} ${report.keys.length === 1 ? "differs" : "differ"}`;
  if (report.keys.length) drawPairs(byId("keys"), "key", report.keys);
  boxView("differences", drawComparison);
}

function listen() {
  byId("search").oninput = event => change(filtering({ search: event.target.value || null }), "search");
  byId("cores").onchange = event => change({ cores: event.target.value === CORES[0] ? null : event.target.value });
  byId("zoom-in").onclick = () => change(zooming(0.5));
  byId("zoom-out").onclick = () => change(zooming(2));
  byId("reset").onclick = () => change(zooming(Infinity));
  byId("peak").onclick = () => {
    const { peak } = chosenKernel()?.run ?? runs[0];
    if (peak) change({ ...goingTo(peak), peak: 1 });
  };
  document.querySelector("main").addEventListener("focusin", event => { lastInMain = event.target; });
  addEventListener("keydown", event => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
    if (event.key === "Escape") {
      if (byId("instructions").contains(event.target)) timelines[0].canvas.focus();
      closeInspector();
    }
    const jumps = { "/": "#search", k: "#kernels tr[tabindex='0']", t: "#timelines canvas", i: "#instructions tr[tabindex='0']", e: "#inspector" };
    if (!Object.hasOwn(jumps, event.key)) return;
    event.preventDefault();
    document.querySelector(jumps[event.key])?.focus();
  });
}

startPage(loaded => {
  loadRuns(loaded);
  document.title = `${runs[0].what}: npusim report`;
  addViews();
  listen();
});
