const ABSENT = -32768, EYE_DISTANCE = 3.2;
const [main, slider, button, timeLabel] = ["main", "input", "button", "output"].map(
  (tag) => document.querySelector(tag));
const canvases = [...document.querySelectorAll("canvas")];
const view = { azimuth: 0.49, elevation: 0.35, zoom: 1 };

async function decodeArray(text, ArrayType) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new ArrayType(await new Response(stream).arrayBuffer());
}

const faces = await decodeArray(data.faces, Uint32Array);
const positions = await Promise.all(data.positions.map((text) => decodeArray(text, Int16Array)));
const colors = await Promise.all(data.panels.map((panel) => decodeArray(panel.colors, Uint8Array)));
positions.forEach((quantized, index) => {  // decode the per-frame deltas
  const frameSize = data.panels.find((panel) => panel.trajectory_index === index).node_count * data.dim;
  for (let k = frameSize; k < quantized.length; k++) quantized[k] += quantized[k - frameSize];
});

// Return [right, up, toward the eye, magnification], in units of the longest side.
function projectPoint(point) {
  if (data.dim === 2) return [point[0], point[1], 0, 1];
  const [height, front, lateral] = [0, 1, 2].map((k) => point[(data.up + k) % 3]);
  const { azimuth, elevation } = view;
  const forward = front * Math.cos(azimuth) + lateral * Math.sin(azimuth);
  const depth = forward * Math.cos(elevation) + height * Math.sin(elevation);
  const magnification = EYE_DISTANCE / Math.max(EYE_DISTANCE - depth, 0.2);
  const right = lateral * Math.cos(azimuth) - front * Math.sin(azimuth);
  const up = height * Math.cos(elevation) - forward * Math.sin(elevation);
  return [right * magnification, up * magnification, depth, magnification];
}

const corners = Array.from({ length: 2 ** data.dim }, (_, bits) =>
  data.half_extents.map((half, axis) => ((bits >> axis) & 1 ? half : -half)));
const extent = [0, 1].map((axis) =>
  2.06 * Math.max(...corners.map((corner) => Math.abs(projectPoint(corner)[axis]))) + 2 * data.radius);

function tracePolygon(context, points) {
  context.beginPath();
  points.forEach(([x, y]) => context.lineTo(x, y));
  context.closePath();
}

function drawBox(context) {
  context.strokeStyle = data.theme.wall;
  corners.forEach((corner, bits) => data.half_extents.forEach((_, axis) => {
    if ((bits >> axis) & 1) return;
    tracePolygon(context, [projectPoint(corner), projectPoint(corners[bits | (1 << axis)])]);
    context.stroke();
  }));
}

function drawParticles(context, points, getColor) {
  const order = [...points.keys()].filter((node) => points[node]);
  if (data.dim === 3) order.sort((a, b) => points[a][2] - points[b][2]);
  context.strokeStyle = "#0005";
  for (const node of order) {
    const [x, y, , magnification] = points[node];
    context.fillStyle = `rgb(${getColor(node)})`;
    context.beginPath();
    context.arc(x, y, data.radius * magnification, 0, 2 * Math.PI);
    context.fill();
    if (data.dim === 3) context.stroke();
  }
}

function drawMesh(context, points, getColor) {
  const polygons = Array.from({ length: faces.length / 4 }, (_, k) => [...new Set(faces.subarray(4 * k, 4 * k + 4))]);
  const computeDepth = (polygon) => polygon.reduce((sum, node) => sum + points[node][2], 0) / polygon.length;
  if (data.dim === 3) polygons.sort((a, b) => computeDepth(a) - computeDepth(b));
  for (const polygon of polygons) {
    const outline = polygon.map((node) => points[node]);
    let light = 1;
    if (data.dim === 3 && polygon.length > 2) {
      const [u, v] = [1, 2].map((k) => [0, 1, 2].map((axis) => outline[k][axis] - outline[0][axis]));
      const normal = [u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]];
      const facing = Math.abs(-0.4 * normal[0] + 0.6 * normal[1] + 0.7 * normal[2]);
      light = 0.45 + (0.6 * facing) / (Math.hypot(...normal) || 1);
    }
    const mean = [0, 1, 2].map((k) => (light * polygon.reduce((sum, node) => sum + getColor(node)[k], 0)) / polygon.length);
    context.fillStyle = `rgb(${mean})`;
    context.strokeStyle = data.edges ? "#0007" : context.fillStyle;  // hides seams between cells
    tracePolygon(context, outline);
    context.fill();
    context.stroke();
  }
}

function drawFrame() {
  const sampleIndex = slider.valueAsNumber, frame = data.frames[sampleIndex];
  const time = Number((frame * data.dt).toPrecision(6));
  timeLabel.value = `t = ${time}, frame ${frame}${frame < data.first_predicted ? " (given)" : ""}`;
  data.panels.forEach((panel, index) => {
    const canvas = canvases[index], context = canvas.getContext("2d");
    const width = (canvas.width = canvas.clientWidth * devicePixelRatio);
    const height = (canvas.height = canvas.clientHeight * devicePixelRatio);
    if (3 * sampleIndex * panel.node_count >= colors[index].length) {
      Object.assign(context, { fillStyle: data.theme.muted_text, textAlign: "center" });
      context.font = `${15 * devicePixelRatio}px system-ui`;
      context.fillText("No solver data", width / 2, height / 2);
      return;
    }
    const scale = view.zoom * Math.min(width / extent[0], height / extent[1]);
    context.setTransform(scale, 0, 0, -scale, width / 2, height / 2);
    Object.assign(context, { lineWidth: 1 / scale, lineJoin: "round" });
    const quantized = positions[panel.trajectory_index], frameSize = panel.node_count * data.dim;
    const offset = Math.min(sampleIndex * frameSize, quantized.length - frameSize);  // a static mesh stores one frame
    const points = Array.from({ length: panel.node_count }, (_, node) => {
      const point = quantized.subarray(offset + node * data.dim, offset + (node + 1) * data.dim);
      return point[0] === ABSENT ? null : projectPoint(Array.from(point, (k) => k / data.levels));
    });
    const colorOffset = 3 * sampleIndex * panel.node_count;
    const getColor = (node) => colors[index].subarray(colorOffset + 3 * node, colorOffset + 3 * node + 3);
    if (!faces.length) drawBox(context);
    (faces.length ? drawMesh : drawParticles)(context, points, getColor);
  });
}

// Arrange the panels in a row or a column, whichever gives the larger scale.
function arrangePanels() {
  const computeScale = (columnCount, rowCount) =>
    Math.min(main.clientWidth / columnCount / extent[0], (main.clientHeight / rowCount - 26) / extent[1]);
  const columnCount = computeScale(canvases.length, 1) >= computeScale(1, canvases.length) ? canvases.length : 1;
  main.style.gridTemplateColumns = `repeat(${columnCount}, 1fr)`;
  drawFrame();
}

let timer = 0;
button.onclick = () => {
  clearInterval(timer);
  timer = timer ? 0 : setInterval(() => {
    slider.value = (slider.valueAsNumber + 1) % data.frames.length;
    drawFrame();
  }, 1000 / data.fps);
  button.textContent = timer ? "Pause" : "Play";
};
slider.oninput = drawFrame;
if (data.dim === 3) {
  main.className = "rotatable";
  main.onpointerdown = (event) => main.setPointerCapture(event.pointerId);
  main.onpointermove = (event) => {
    if (!event.buttons) return;
    view.azimuth -= event.movementX / 150;
    view.elevation = Math.max(-1.57, Math.min(1.57, view.elevation + event.movementY / 150));
    drawFrame();
  };
  main.onwheel = (event) => {
    event.preventDefault();
    view.zoom *= Math.exp(-event.deltaY / 800);
    drawFrame();
  };
}
arrangePanels();
new ResizeObserver(arrangePanels).observe(main);
