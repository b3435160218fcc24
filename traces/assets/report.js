// Puts the views on the page, and joins them.
document.title = `${runs[0].what}: npusim report`;
for (const run of runs) drawSummary(byId("summaries"), run);
for (const [term, meaning] of TERMS) {
  add(byId("terms"), "dt", {}, term);
  add(byId("terms"), "dd", {}, meaning);
}

// A kernel that is chosen elsewhere must be in the table too.
on("select", kernel => kernel && !matches(kernel) && liftFilters());
kernelTable();
if (data.comparison) comparisonTables(data.comparison);
setUpTimelines();

const refresh = (id, fill) => () => redraw(byId(id), fill);
const refreshRoofline = refresh("roofline", drawRoofline);
const refreshInspector = refresh("inspector", drawInspector);
for (const view of [refresh("breakdown", drawBreakdown), refresh("filters", drawFilters), refreshRoofline]) on("filter", view);
for (const view of [refreshRoofline, refreshInspector]) on("select", view);

byId("search").oninput = event => {
  state.search = event.target.value.trim().toLowerCase();
  setFilters({});
};
addEventListener("keydown", event => {
  if (event.key === "Escape") select(null);
  if (event.key !== "i" || event.target === byId("search") || event.ctrlKey || event.metaKey) return;
  const list = byId("inspector").querySelector("details");
  if (list) Object.assign(list, { open: true }).firstChild.focus();
});
new ResizeObserver(() => {
  if (byId("timelines").clientWidth === timelines[0].gutter + timelines[0].width) return;
  requestAnimationFrame(() => {
    layOutTimelines();
    refreshRoofline();
  });
}).observe(document.body);

setFilters({});
refreshInspector();
loadDetails().then(() => {
  layOutTimelines();
  refreshInspector();
  document.body.dataset.ready = "";
});
