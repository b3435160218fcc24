// Each pipe's instructions along the cycles, with a line at the current one.
const LANE_HEIGHT = 18;
const GUTTER = data.cores.length > 1 ? 116 : 48;
const firstCycle = instructions[0]?.start ?? 0;
const lastCycle = instructions.reduce((last, x) => Math.max(last, x.end), firstCycle + 1);

// The cycles in view, which follow the current instruction.
function view() {
  const length = (lastCycle - firstCycle) / state.zoom;
  const start = Math.max(firstCycle, Math.min(current().start - length / 2, lastCycle - length));
  return { start, length, scale: (byId("timeline").clientWidth - GUTTER - 2) / length };
}

function drawTimeline() {
  const canvas = byId("timeline"), { start, length, scale } = view();
  const pen = sized(canvas, canvas.clientWidth, lanes.length * LANE_HEIGHT);
  const place = cycle => GUTTER + (cycle - start) * scale;
  Object.assign(pen, { font: "11px system-ui", textBaseline: "middle", strokeStyle: "#000", lineWidth: 2 });
  lanes.forEach((lane, row) => {
    const y = row * LANE_HEIGHT;
    for (const x of lane.own.filter(({ start, end }) => end > start)) {
      const width = Math.max((x.end - x.start) * scale - 1, 1);
      pen.fillStyle = x.awaits ? "#aaa" : data.pipes[lane.pipe];
      pen.fillRect(place(x.start), y + (x.awaits ? 8 : 2), width, x.awaits ? 1.5 : LANE_HEIGHT - 4);
    }
    const x = current();
    if (lane.own.includes(x)) pen.strokeRect(place(x.start), y + 2, (x.end - x.start) * scale, LANE_HEIGHT - 4);
    pen.clearRect(0, y, GUTTER - 1, LANE_HEIGHT);
    pen.fillStyle = "#1c1c1c";
    pen.fillText(lane.label, 0, y + LANE_HEIGHT / 2);
  });
  pen.fillRect(place(current().start), 0, 1, lanes.length * LANE_HEIGHT);
  byId("range").textContent = `cycles ${number(start)} to ${number(start + length)}`;
}

// The instruction nearest to a click, in its lane. A flag counts only while it waits.
function clicked(event) {
  const { start, scale } = view(), cycle = start + (event.offsetX - GUTTER) / scale;
  const { own } = lanes[Math.min(Math.floor(event.offsetY / LANE_HEIGHT), lanes.length - 1)];
  const distance = x => Math.max(x.start - cycle, cycle - x.end, 0) * scale + (isFlag(x) ? 3 : 0);
  const lasting = own.filter(x => x.end > x.start);
  return largest(lasting.length ? lasting : own, x => -distance(x));
}
