// A table that sorts, and shows a page at a time. Its order and its page are in the address.
const PAGE = 100;
const byText = new Intl.Collator("en", { numeric: true }).compare;

// A column has a `name` and a `value`. Numbers have a `format`; text may have a `colour`, or be `long`.
// `sort` is the name of a column, behind a minus for the largest first.
// If rows can be chosen, `choose` gives the changes to the state, and `isChosen` finds the row again.
function drawTable(box, table) {
  const { id, columns, sort, isChosen = () => false } = table;
  const order = getOneOf(`${id}.sort`, [sort, ...columns.flatMap(({ name }) => [name, `-${name}`])]);
  const rows = sortedRows(table.rows, columns.find(({ name }) => name === order.replace(/^-/, "")), order[0] === "-" ? -1 : 1);
  const chosen = rows.findIndex(isChosen);
  const pages = Math.ceil(rows.length / PAGE);
  const page = clamp(Math.floor(getNumber(`${id}.page`, 1 + chosen / PAGE)), 1, Math.max(pages, 1));
  const first = (page - 1) * PAGE;
  const list = add(box, "div", { class: "scroll", "data-list": id, "data-shows": `${order} ${page} ${rows.length}`, "data-page": page });
  const grid = add(list, "table", { "aria-label": table.label, ...(table.choose && { role: "grid" }) });
  const head = add(add(grid, "thead"), "tr");
  for (const column of columns) drawHeader(head, id, column, order);
  const body = add(grid, "tbody");
  const entry = chosen >= first && chosen < first + PAGE ? chosen : first; // where Tab enters
  rows.slice(first, first + PAGE).forEach((row, index) => {
    const line = drawRow(body, columns, row);
    if (table.choose) makeChoosable(line, table, rows, first + index, chosen, entry);
  });
  if (!table.choose) Object.assign(list, { tabIndex: 0 }).dataset.key = id;
  if (!rows.length) add(box, "p", { class: "hint" }, table.ifEmpty ?? "Nothing matches; clear the search or a filter.");
  if (pages > 1) drawPager(box, id, page, rows.length, chosen);
}

// Rows without a value come last, either way.
function sortedRows(rows, { value, format, rank = value }, sign) {
  const compare = format ? (a, b) => a - b : byText;
  const keyed = rows.map(row => [rank(row), row]);
  keyed.sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : sign * compare(a, b)));
  return keyed.map(([, row]) => row);
}

function drawHeader(head, id, { name, format, rises = !format }, order) {
  const cell = add(head, "th", { class: format ? "" : "text", title: TERMS.get(name) ?? "" });
  const [up, down] = [name, `-${name}`];
  if (order === up || order === down) cell.setAttribute("aria-sort", order === up ? "ascending" : "descending");
  const next = order === up ? down : order === down || rises ? up : down;
  add(cell, "button", { "data-key": `${id}.sort=${name}` }, name).onclick = () => change({ [`${id}.sort`]: next, [`${id}.page`]: null });
}

function drawRow(body, columns, row) {
  const line = add(body, "tr");
  for (const { value, format, colour, long } of columns) {
    const own = value(row);
    const cell = add(line, "td", { class: format ? "" : long ? "text long" : "text" });
    const text = own === null ? "" : format?.(own) ?? own;
    const holder = long ? addName(cell, "span", {}, text) : Object.assign(cell, { textContent: text });
    if (colour) holder.prepend(swatch(holder, colour(own)));
  }
  return line;
}

function makeChoosable(line, { id, choose }, rows, place, chosen, entry) {
  line.setAttribute("aria-selected", place === chosen);
  line.tabIndex = place === entry ? 0 : -1;
  line.dataset.key = `${id}:${place}`;
  const go = (to, gesture) => {
    change({ ...choose(rows[to]), [`${id}.page`]: null }, gesture);
    const reached = document.querySelector(`[data-list="${id}"] [aria-selected=true]`);
    reached?.focus({ preventScroll: true });
    if (reached) keepInView(reached);
  };
  line.onclick = () => go(place, null);
  line.onkeydown = event => {
    const steps = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, Home: -Infinity, End: Infinity, Enter: 0, " ": 0 };
    if (!(event.key in steps)) return;
    event.preventDefault();
    go(clamp(place + steps[event.key], 0, rows.length - 1), id);
  };
}

// Within the window, less what the page's scroll padding keeps free.
function keepInView(element) {
  const covered = Number.parseFloat(getComputedStyle(document.documentElement).scrollPaddingBottom) || 0;
  const { top, bottom } = element.getBoundingClientRect();
  scrollBy(0, Math.min(top, Math.max(bottom - innerHeight + covered, 0)));
}

function drawPager(box, id, page, count, chosen) {
  const pager = add(box, "p", { class: "controls hint" });
  const last = Math.min(page * PAGE, count);
  const button = (label, to, disabled) => {
    const onclick = () => change({ [`${id}.page`]: to });
    Object.assign(add(pager, "button", { "data-key": `${id}.${label}` }, label), { disabled, onclick });
  };
  button("Previous", page - 1, page === 1);
  button("Next", page + 1, last === count);
  pager.append(`${number((page - 1) * PAGE + 1)} to ${number(last)} of ${number(count)}`);
  if (chosen >= 0 && Math.floor(chosen / PAGE) + 1 !== page) button("Back to the chosen row", null, false);
}
