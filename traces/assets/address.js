// The page's one state. It lives in the address, and every view is drawn from it.
const QUIET_MS = 120; // browsers limit how often an address may change
const views = [];
let state = new URLSearchParams(location.hash.slice(1));
let drawing = null;
let lastGesture = null;
let waiting = null;

// A view is drawn again when a key that it has read changes.
function get(key) {
  drawing?.keys.add(key);
  return state.get(key);
}

function getNumber(key, otherwise) {
  const value = Number.parseFloat(get(key));
  return Number.isFinite(value) ? value : otherwise;
}

const getOneOf = (key, allowed) => (allowed.includes(get(key)) ? get(key) : allowed[0]);
const view = draw => views.push({ draw, keys: new Set() });
const boxView = (id, fill) => view(() => redraw(byId(id), fill));

// Null removes a key. Changes in a row with the same `gesture`, such as typing, are one step for Back.
function change(changes, gesture = null) {
  const next = new URLSearchParams(state);
  for (const [key, value] of Object.entries(changes)) {
    if (value === null || value === undefined) next.delete(key);
    else next.set(key, value);
  }
  if (`${next}` === `${state}`) return;
  const goesOn = gesture !== null && gesture === lastGesture;
  if (waiting && !goesOn) writeAddress();
  lastGesture = gesture;
  show(next);
  if (!goesOn) history.pushState(null, "", `#${state}`);
  else if (gesture === "drag") waiting ??= setTimeout(writeAddress, QUIET_MS);
  else writeAddress();
}

function writeAddress() {
  waiting = clearTimeout(waiting);
  history.replaceState(null, "", `#${state}`);
}

function show(next) {
  const before = state;
  state = next;
  drawViews(views.filter(({ keys }) => [...keys].some(key => before.get(key) !== next.get(key))));
}

// What has the focus stays where it is on the screen, whatever changes above it.
function drawViews(stale) {
  const keyOf = element => element.dataset.key ?? element;
  const focused = document.activeElement;
  const { top } = focused.getBoundingClientRect();
  byId("tooltip").hidden = true;
  for (drawing of stale) {
    drawing.keys.clear();
    drawing.draw();
  }
  drawing = null;
  const now = document.activeElement;
  if (now.closest("main") && keyOf(now) === keyOf(focused)) scrollBy(0, now.getBoundingClientRect().top - top);
}

// Empties a box and fills it again. Its lists stay scrolled, with their chosen item in view. The
// keyboard stays on the element with the same `data-key`, or else in the same part of the box.
function redraw(box, fill) {
  const focused = box.contains(document.activeElement) ? document.activeElement : null;
  const part = focused?.closest("[id]").id;
  const lists = () => [...box.querySelectorAll("[data-list]")];
  const scrolled = new Map(lists().map(list => [list.dataset.list, [list.scrollLeft, list.scrollTop, list.dataset.shows]]));
  box.style.minHeight = `${box.offsetHeight}px`;
  box.replaceChildren();
  fill(box);
  box.style.minHeight = "";
  for (const list of lists()) {
    const [left, top, showed] = scrolled.get(list.dataset.list) ?? [0, 0];
    list.scrollTo(left, showed === list.dataset.shows ? top : 0);
    reveal(list, list.querySelector("[aria-selected=true], [aria-pressed=true]"));
  }
  if (!focused) return;
  const same = [...box.querySelectorAll("[data-key]")].find(e => e.dataset.key === focused.dataset.key && !e.disabled);
  (same ?? byId(part)?.querySelector("[tabindex='0'], button:enabled"))?.focus({ preventScroll: true });
}

// Only the list scrolls, so the page stays where the reader is.
function reveal(list, item) {
  if (!item) return;
  const [outer, inner] = [list, item].map(element => element.getBoundingClientRect());
  const top = outer.top + (list.querySelector("th")?.offsetHeight ?? 0) + 1;
  list.scrollTop += Math.min(inner.top - top, Math.max(inner.bottom - outer.top - list.clientHeight, 0));
}

// Buttons of which one is pressed. `options` are pairs of a value and its label; the first is the default.
function drawToggles(box, key, options, alsoChange = {}) {
  const chosen = getOneOf(key, options.map(([value]) => value));
  const group = add(box, "span", { class: "toggles", role: "group" });
  for (const [value, label] of options) {
    const button = add(group, "button", { "aria-pressed": value === chosen, "data-key": `${key}=${value}` }, label);
    button.onclick = () => change({ ...alsoChange, [key]: value === options[0][0] ? null : value });
  }
  return chosen;
}

function tip(event, text) {
  const tooltip = byId("tooltip");
  tooltip.textContent = text;
  tooltip.hidden = !text || event.pointerType === "touch";
  tooltip.style.left = "0";
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20))}px`;
  tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 4)}px`;
}

// `setUp` takes the page's data, and adds its views.
async function startPage(setUp) {
  setUp(await unpacked(data.packed).json());
  drawViews(views);
  addEventListener("popstate", () => {
    waiting = clearTimeout(waiting);
    lastGesture = null;
    show(new URLSearchParams(location.hash.slice(1)));
  });
  let width = document.body.clientWidth;
  addEventListener("resize", () => {
    if (width !== document.body.clientWidth) drawViews(views);
    width = document.body.clientWidth;
  });
  document.body.dataset.ready = "";
}
