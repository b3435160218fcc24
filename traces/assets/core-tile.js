// The tile that the current instruction wrote, as a heat map with its fractals outlined.
const TILE_HEIGHT = 280;
const CELL_WITH_DIGITS = 34;
const valueText = value => String(Number.isInteger(value) ? value : +value.toPrecision(5));

function tileValues({ at, shown: [rows, columns] }) {
  return values.subarray(at, at + rows * columns);
}

// Blue below zero, white at it and red above. What is no number is grey.
function heat(value, most) {
  if (!Number.isFinite(value)) return [120, 120, 120];
  const share = Math.sqrt(Math.abs(value) / (most || 1));
  return (value < 0 ? [33, 102, 172] : [178, 24, 43]).map(full => 255 + (full - 255) * share);
}

function drawTile() {
  const { tile, writes } = current(), canvas = byId("tile");
  canvas.hidden = !tile;
  byId("tile-scale").textContent = byId("tile-value").textContent = "";
  byId("tile-about").textContent = tile ? tileAbout(tile, writes[0]) : "Nothing: it moves no data.";
  if (!tile) return;
  const [rows, columns] = tile.shown, own = tileValues(tile), room = byId("written").clientWidth - 2;
  const most = own.reduce((best, value) => (Number.isFinite(value) ? Math.max(best, Math.abs(value)) : best), 0);
  const cellWidth = Math.min(room / columns, Math.max(TILE_HEIGHT / rows, 1), 48);
  const cellHeight = Math.min(Math.max(cellWidth, 12), TILE_HEIGHT / rows);
  const pen = sized(canvas, columns * cellWidth, rows * cellHeight);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(heatImage(own, rows, columns, most), 0, 0, columns * cellWidth, rows * cellHeight);
  const [down, across] = tile.fractal ?? tile.shown;
  pen.strokeStyle = "#222";
  for (let row = 0; row < rows; row += down) {
    for (let column = 0; column < columns; column += across) {
      pen.strokeRect(column * cellWidth, row * cellHeight, across * cellWidth, down * cellHeight);
    }
  }
  if (cellWidth >= CELL_WITH_DIGITS) writeDigits(pen, own, columns, most, cellWidth, cellHeight);
  const grey = own.some(value => !Number.isFinite(value)) ? " Grey is NaN or infinite, as are bytes never written." : "";
  byId("tile-scale").textContent = `From blue at −${valueText(most)}, through white at 0, to red at ${valueText(most)}.${grey}`;
  if (!state.cell) return;
  const [row, column] = state.cell.map((n, axis) => Math.max(0, Math.min(n, tile.shown[axis] - 1)));
  state.cell = [row, column];
  pen.lineWidth = 2;
  pen.strokeRect(column * cellWidth - 1, row * cellHeight - 1, cellWidth + 2, cellHeight + 2);
  byId("tile-value").textContent = `[${row}, ${column}] = ${valueText(own[row * columns + column])}`;
}

function tileAbout({ shape, shown, dtype, fractal }, span) {
  const where = span ? ` at ${span[1]}[${span[2]}]` : " into another core's UB";
  const fractals = fractal ? `, in fractals of ${fractal.join("×")}` : "";
  const part = `${shape}` === `${shown}` ? "" : ` The first ${shown.join("×")} are shown.`;
  return `${shape.join("×")} ${dtype}${where}${fractals}.${part}`;
}

function heatImage(own, rows, columns, most) {
  const image = new ImageData(columns, rows), canvas = new OffscreenCanvas(columns, rows);
  own.forEach((value, place) => image.data.set([...heat(value, most), 255], 4 * place));
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function writeDigits(pen, own, columns, most, width, height) {
  Object.assign(pen, { font: "10px system-ui", textAlign: "center", textBaseline: "middle" });
  own.forEach((value, place) => {
    const [x, y] = [(place % columns + 0.5) * width, (Math.floor(place / columns) + 0.5) * height];
    pen.fillStyle = Math.abs(value) > 0.6 * most ? "#fff" : "#000";
    pen.fillText(+value.toPrecision(2), x, y, width - 2);
  });
}

// Gives the pen of a canvas of that size in CSS pixels.
function sized(canvas, width, height) {
  Object.assign(canvas, { width: Math.ceil(width * devicePixelRatio), height: Math.ceil(height * devicePixelRatio) });
  canvas.style.height = `${height}px`;
  if (canvas.id === "tile") canvas.style.width = `${width}px`;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return pen;
}

function setUpTile() {
  const canvas = byId("tile");
  canvas.onpointermove = canvas.onpointerdown = event => {
    const [rows, columns] = current().tile.shown;
    state.cell = [event.offsetY / canvas.clientHeight * rows, event.offsetX / canvas.clientWidth * columns].map(Math.floor);
    drawTile();
  };
  canvas.onkeydown = event => {
    const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!move) return;
    event.preventDefault();
    event.stopPropagation();
    state.cell = state.cell ? state.cell.map((n, axis) => n + move[axis]) : [0, 0];
    drawTile();
  };
}
