// Names come from users, so they reach the page only as text nodes and as canvas text.
"use strict";

const plan = JSON.parse(document.getElementById("plan").textContent);
const byId = (id) => document.getElementById(id);
const canvas = byId("chart");
const pen = canvas.getContext("2d");

const PALETTE = ["#4c8bd9", "#f0a03c", "#4fb58a", "#a481d8", "#e5736a", "#45b3c7", "#cdb63f", "#e08bbd",
  "#7f93b2", "#93bd55", "#bd8b62", "#7278dd"];
const MARGIN = { left: 72, right: 16, top: 28, bottom: 30 };
const LOOP_ROW = 17;

let variant; // The one on show, with what prepare() adds.
let view; // The launches and bytes in sight: {left, right, low, high}.
let cursor = 0; // The launch that the side panel describes.
let pinned = null; // A source line that stays highlighted.
let previewed = null; // One that is highlighted while the pointer is on it.
let hovered = null; // {buffer} or {launch}.

// Text

function scaled(value, base, units) {
  let unit = 0;
  for (; value >= base && unit < units.length - 1; unit++) value /= base;
  return `${Number(value.toPrecision(value >= 1000 ? 4 : 3))}${units[unit]}`;
}
const bytes = (value) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB"]);
const quantity = (value) => scaled(value, 1000, ["", " k", " M", " G", " T", " P"]);
const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const percent = (part, whole) => `${whole > 0 ? ((100 * part) / whole).toFixed(1) : 0}%`;
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function element(tag, { style = {}, ...properties }, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  Object.assign(node.style, style);
  node.append(...children);
  return node;
}
const swatch = (background) => element("span", { className: "swatch", style: { background } });

// The model

/** The items' amounts added up by source line, largest first. */
function byLine(items, amount) {
  const lines = new Map();
  for (const item of [...items].sort((a, b) => amount(b) - amount(a))) {
    if (!lines.has(item.source)) lines.set(item.source, { source: item.source, amount: 0, items: [] });
    lines.get(item.source).amount += amount(item);
    lines.get(item.source).items.push(item);
  }
  return [...lines.values()].sort((a, b) => b.amount - a.amount);
}

function prepare(source) {
  const arena = source.buffers.filter((buffer) => buffer.inArena);
  for (const buffer of arena) {
    buffer.uses = [];
    buffer.text = [buffer.name, buffer.type, buffer.source, buffer.node].join("\n").toLowerCase();
  }
  source.launches.forEach((launch, index) => {
    launch.index = index;
    for (const number of new Set([...launch.reads, ...launch.writes])) source.buffers[number].uses?.push(index);
    if (2 * launch.recomputed > launch.flops) for (const number of launch.writes) source.buffers[number].redone = true;
  });
  const live = new Array(source.launches.length + 1).fill(0);
  for (const buffer of arena) {
    live[buffer.first] += buffer.bytes;
    live[buffer.last + 1] -= buffer.bytes;
  }
  for (let index = 1; index < live.length; index++) live[index] += live[index - 1];
  const open = [];
  for (const loop of source.loops) {
    while (open.length > 0 && open.at(-1).end <= loop.first) open.pop();
    loop.depth = open.push(loop) - 1;
  }
  const lines = byLine(arena, (buffer) => buffer.bytes * (buffer.last - buffer.first + 1));
  return {
    ...source,
    arena,
    live,
    colors: new Map(lines.map((line, rank) => [line.source, PALETTE[rank % PALETTE.length]])),
    streams: [...new Set(source.launches.map((launch) => launch.stream))].sort((a, b) => a - b),
    loopRows: source.loops.reduce((most, loop) => Math.max(most, loop.depth + 1), 0),
    mostFlops: source.launches.reduce((most, launch) => Math.max(most, launch.flops), 1),
    width: Math.max(source.launches.length, 1),
    height: 1.03 * arena.reduce((most, buffer) => Math.max(most, buffer.offset + buffer.bytes), 64),
  };
}

const colorOf = (source) => variant.colors.get(source) ?? "#8a93a3";

/** A test of whether a buffer is highlighted. */
function highlight() {
  const query = byId("search").value.toLowerCase();
  const line = previewed ?? pinned;
  return (buffer) => buffer.text.includes(query) && (line === null || buffer.source === line);
}

// The chart

function layout() {
  const laneHeight = Math.min(24, canvas.clientHeight / 4 / variant.streams.length);
  const right = canvas.clientWidth - MARGIN.right;
  const lanesEnd = canvas.clientHeight - MARGIN.bottom;
  const lanes = lanesEnd - laneHeight * variant.streams.length;
  const loops = lanes - LOOP_ROW * variant.loopRows;
  const bottom = loops - 8;
  const perLaunch = (right - MARGIN.left) / (view.right - view.left);
  const perByte = (bottom - MARGIN.top) / (view.high - view.low);
  return {
    right, bottom, loops, lanes, lanesEnd, laneHeight, perLaunch, perByte,
    x: (launch) => MARGIN.left + (launch - view.left) * perLaunch,
    y: (offset) => bottom - (offset - view.low) * perByte,
    lane: (launch) => lanes + laneHeight * variant.streams.indexOf(launch.stream),
    launchAt: (x) => view.left + (x - MARGIN.left) / perLaunch,
    offsetAt: (y) => view.low + (bottom - y) / perByte,
  };
}

function label(text, x, y, color, align = "left") {
  pen.fillStyle = color;
  pen.textAlign = align;
  pen.fillText(text, x, y);
}

function polyline(points, color, dash = []) {
  pen.strokeStyle = color;
  pen.setLineDash(dash);
  pen.beginPath();
  for (const [x, y] of points) pen.lineTo(x, y);
  pen.stroke();
  pen.setLineDash([]);
}

function clipped(at, top, bottom, paint) {
  pen.save();
  pen.beginPath();
  pen.rect(MARGIN.left, top, at.right - MARGIN.left, bottom - top);
  pen.clip();
  paint();
  pen.restore();
}

const stripes = (() => {
  const tile = element("canvas", { width: 7, height: 7 });
  const tilePen = tile.getContext("2d");
  tilePen.fillStyle = "#ffffff80";
  for (let step = 0; step < 14; step++) tilePen.fillRect(step % 7, (13 - step + (step >= 7)) % 7, 1, 1);
  return pen.createPattern(tile, "repeat");
})();

function drawAxes(at, theme) {
  const byteStep = 2 ** Math.ceil(Math.log2(Math.max(44 / at.perByte, 1)));
  for (let offset = Math.ceil(view.low / byteStep) * byteStep; offset <= view.high; offset += byteStep) {
    polyline([[MARGIN.left, at.y(offset)], [at.right, at.y(offset)]], theme.rule);
    label(bytes(offset), MARGIN.left - 8, at.y(offset), theme.faint, "right");
  }
  const power = 10 ** Math.floor(Math.log10(Math.max(70 / at.perLaunch, 1)));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power * at.perLaunch >= 70 || factor === 10);
  for (let launch = Math.ceil(view.left / step) * step; launch + 0.5 < view.right; launch += step) {
    label(launch, at.x(launch + 0.5), at.lanesEnd + 14, theme.faint, "center");
  }
  label("launch", MARGIN.left - 14, at.lanesEnd + 14, theme.faint, "right");
  label("offset", MARGIN.left - 8, 14, theme.faint, "right");
  for (const stream of at.laneHeight >= 11 ? variant.streams : []) {
    label(`stream ${stream}`, MARGIN.left - 8, at.lane({ stream }) + at.laneHeight / 2, theme.faint, "right");
  }
}

/** The buffer's [x, y, width, height], cut to what is in sight, or null. */
function rectangle(at, buffer) {
  const left = Math.max(at.x(buffer.first), MARGIN.left - 2);
  const top = Math.max(at.y(buffer.offset + buffer.bytes), MARGIN.top - 2);
  const width = Math.min(at.x(buffer.last + 1), at.right + 2) - left;
  const height = Math.min(at.y(buffer.offset), at.bottom + 2) - top;
  if (width <= 0 || height <= 0) return null;
  return [left, top, width > 4 ? width - 1 : width, height > 4 ? height - 1 : height];
}

function drawBuffers(at, theme) {
  const isLit = highlight();
  for (const buffer of variant.arena) {
    const box = rectangle(at, buffer);
    if (box === null) continue;
    const [x, y, width, height] = box;
    pen.globalAlpha = isLit(buffer) ? 1 : 0.13;
    for (const fill of buffer.redone ? [colorOf(buffer.source), stripes] : [colorOf(buffer.source)]) {
      pen.fillStyle = fill;
      pen.fillRect(...box);
    }
    if (height < 12 || width < 30) continue;
    const fits = (text) => pen.measureText(text).width < width - 8;
    const text = [`${buffer.name}  ${buffer.type}`, buffer.name].find(fits);
    if (text) label(text, x + 4, y + height / 2 + 0.5, "#10151f");
  }
  const steps = variant.launches.flatMap((_, index) =>
    [index, index + 1].map((edge) => [at.x(edge), at.y(variant.live[index])]));
  pen.globalAlpha = 0.5;
  polyline(steps, theme.ink);
  pen.globalAlpha = 1;

  const touched = hovered?.launch && [...hovered.launch.reads, ...hovered.launch.writes];
  pen.lineWidth = 2;
  for (const buffer of hovered?.buffer ? [hovered.buffer] : (touched ?? []).map((index) => variant.buffers[index])) {
    const box = buffer.inArena && rectangle(at, buffer);
    if (box) pen.strokeRect(...box);
  }
  pen.fillStyle = theme.ink;
  for (const use of hovered?.buffer?.uses ?? []) {
    pen.fillRect(at.x(use + 0.5) - 2, at.y(hovered.buffer.offset + hovered.buffer.bytes / 2) - 2, 4, 4);
  }
}

function drawSchedule(at, theme) {
  for (const loop of variant.loops) {
    const left = Math.max(at.x(loop.first), MARGIN.left);
    const width = at.x(loop.end) - left;
    if (width <= 0) continue;
    pen.fillStyle = theme.rule;
    pen.fillRect(left, at.loops + loop.depth * LOOP_ROW, Math.max(width - 1, 1), LOOP_ROW - 2);
    const text = [`loop × ${loop.trips}`, `×${loop.trips}`].find((each) => pen.measureText(each).width < width - 4);
    if (text) label(text, left + 3, at.loops + loop.depth * LOOP_ROW + 8, theme.ink);
  }
  const middle = (launch) => [at.x(launch.index + 0.5), at.lane(launch) + at.laneHeight / 2];
  for (const launch of variant.launches.slice(Math.floor(view.left), Math.ceil(view.right))) {
    const height = (at.laneHeight - 3) * (0.2 + 0.8 * Math.sqrt(launch.flops / variant.mostFlops));
    const width = at.perLaunch > 3 ? at.perLaunch - 1 : Math.max(at.perLaunch, 1);
    pen.fillStyle = launch.recomputed > 0 ? theme.accent : theme.faint;
    pen.fillRect(at.x(launch.index), at.lane(launch) + at.laneHeight - height, width, height);
    if (at.perLaunch < 3 && launch !== hovered?.launch) continue;
    for (const awaited of launch.waits) polyline([middle(variant.launches[awaited]), middle(launch)], theme.ink);
  }
}

function draw() {
  const style = getComputedStyle(document.body);
  const theme = Object.fromEntries(
    ["ink", "faint", "rule", "accent"].map((name) => [name, style.getPropertyValue(`--${name}`)]));
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  const at = layout();
  if (at.perByte <= 0 || at.perLaunch <= 0) return;
  drawAxes(at, theme);
  clipped(at, MARGIN.top, at.bottom, () => drawBuffers(at, theme));
  clipped(at, at.loops, at.lanesEnd, () => drawSchedule(at, theme));
  label("line: bytes alive · stripes: recomputed · bars: operations, pink if recomputed", MARGIN.left, 14, theme.faint);
  const x = at.x(cursor + 0.5);
  clipped(at, MARGIN.top - 4, at.lanesEnd, () => polyline([[x, 0], [x, at.lanesEnd]], theme.accent, [4, 3]));
}

// The panels

function lineButton(line, largest, amount, note) {
  const color = colorOf(line.source);
  const button = element("button", { className: "line", title: line.source },
    element("span", {}, swatch(color), line.source.replace(/^.*\//, "")),
    element("b", {}, amount),
    element("small", {}, note),
    element("span", { className: "bar", style: { background: color, width: percent(line.amount, largest) } }));
  button.setAttribute("aria-pressed", line.source === pinned);
  const preview = (source) => () => {
    previewed = source;
    draw();
  };
  button.onpointerenter = preview(line.source);
  button.onpointerleave = preview(null);
  button.onclick = () => {
    pinned = pinned === line.source ? null : line.source;
    for (const other of document.querySelectorAll(".line")) other.setAttribute("aria-pressed", other.title === pinned);
    draw();
  };
  return button;
}

function showAlive() {
  const alive = variant.arena.filter((buffer) => buffer.first <= cursor && cursor <= buffer.last);
  byId("alive-title").textContent = cursor === variant.peak ? "At the peak" : "Alive";
  byId("alive-note").textContent = `${bytes(variant.live[cursor])} in ${counted(alive.length, "buffer")}, at launch ${cursor}`;
  const lines = byLine(alive, (buffer) => buffer.bytes);
  byId("alive").replaceChildren(...lines.map((line) => {
    const [largest] = line.items;
    const more = line.items.length > 1 ? ` and ${line.items.length - 1} more` : "";
    return lineButton(line, lines[0].amount, bytes(line.amount), `${largest.name} ${largest.type}${largest.node ? ` in ${largest.node}` : ""}${more}`);
  }));
}

function showWork() {
  const flops = sum(variant.launches, (launch) => launch.runs * launch.flops);
  const lines = byLine(variant.launches.filter((launch) => launch.recomputed > 0), (launch) => launch.runs * launch.recomputed);
  const recomputed = sum(lines, (line) => line.amount);
  byId("summary").textContent = [
    plan.arch,
    counted(sum(variant.launches, (launch) => launch.runs), "launch", "launches"),
    `${quantity(flops)} operations`,
    counted(variant.arena.length, "arena buffer"),
    `${percent(variant.liveBytes, plan.arenaBytes)} of the arena alive at the peak`,
  ].join(" · ");
  byId("recomputed-note").textContent =
    recomputed > 0 ? `${quantity(recomputed)} operations, ${percent(recomputed, flops)} of the step` : "Nothing";
  byId("recomputed").replaceChildren(...lines.map((line) => lineButton(line, lines[0].amount, quantity(line.amount),
    `${percent(line.amount, flops)} of the step, in ${counted(line.items.length, "launch", "launches")}`)));
}

function showMemory() {
  const parts = plan.parts.map((part, rank) => ({ ...part, color: PALETTE[rank] })).filter((part) => part.bytes > 0);
  const total = sum(parts, (part) => part.bytes);
  document.title = plan.title;
  byId("savings").append(...(plan.savings.length > 0 ? plan.savings : ["done nothing"]).map((line) => element("p", {}, line)));
  byId("title").textContent = `${plan.title} needs ${bytes(total)}`;
  byId("parts").append(...parts.map((part) =>
    element("div", { style: { background: part.color, width: percent(part.bytes, total) } })));
  byId("legend").append(...parts.map((part) => element("span", {}, swatch(part.color), `${part.name} ${bytes(part.bytes)}`)));
}

function describe({ buffer, launch }) {
  if (buffer) {
    return [
      `${buffer.name} ${buffer.type}`,
      buffer.node ? `${buffer.source} (${buffer.node})` : buffer.source,
      `${bytes(buffer.bytes)} at offset ${buffer.offset.toLocaleString("en")}`,
      `launches ${buffer.first} to ${buffer.last}${buffer.redone ? ", recomputed" : ""}`,
    ];
  }
  const names = (verb, numbers) => numbers.length > 0 && `${verb} ${numbers.map((n) => variant.buffers[n].name).join(", ")}`;
  return [
    `launch ${launch.index}: ${launch.kernel}`,
    launch.node ? `${launch.source} (${launch.node})` : launch.source,
    `${quantity(launch.flops)} operations${launch.recomputed > 0 ? `, ${quantity(launch.recomputed)} recomputed` : ""}`,
    launch.runs > 1 && `runs ${launch.runs} times`,
    names("reads", launch.reads),
    names("writes", launch.writes),
    launch.waits.length > 0 && `waits for launch ${launch.waits.join(", ")}`,
  ].filter(Boolean);
}

function showTip(event) {
  const tip = byId("tip");
  tip.hidden = hovered === null;
  if (hovered === null) return;
  const [heading, ...details] = describe(hovered);
  tip.replaceChildren(element("b", {}, heading), ...details.map((text) => element("p", {}, text)));
  tip.style.left = tip.style.top = "0";
  tip.style.left = `${clamp(event.clientX + 14, 0, innerWidth - tip.offsetWidth - 4)}px`;
  tip.style.top = `${event.clientY + (event.clientY + tip.offsetHeight + 18 > innerHeight ? -tip.offsetHeight - 14 : 14)}px`;
}

// Interaction

function thingAt(x, y) {
  const at = layout();
  if (x < MARGIN.left || x >= at.right || y < MARGIN.top || y > at.lanesEnd) return null;
  const index = Math.floor(at.launchAt(x));
  if (y > at.bottom) return variant.launches[index] ? { launch: variant.launches[index] } : null;
  const offset = at.offsetAt(y);
  const buffer = variant.arena.find((each) =>
    each.first <= index && index <= each.last && each.offset <= offset && offset < each.offset + each.bytes);
  return buffer ? { buffer } : null;
}

function look(left, width, low, height) {
  left = clamp(left, 0, variant.width - width);
  low = clamp(low, 0, variant.height - height);
  view = { left, right: left + width, low, high: low + height };
  draw();
}
const lookAtAll = () => look(0, variant.width, 0, variant.height);

function pick(launch) {
  cursor = clamp(launch, 0, variant.width - 1);
  previewed = null;
  showAlive();
  draw();
}

function search() {
  const query = byId("search").value.toLowerCase();
  const found = variant.arena.filter((buffer) => buffer.text.includes(query));
  byId("found").textContent = query === "" ? "" : counted(found.length, "buffer");
  draw();
}

function show(index) {
  variant = prepare(plan.variants[index]);
  pinned = hovered = null;
  lookAtAll();
  showWork();
  pick(variant.peak);
  search();
}

let drag = null;
canvas.onpointerdown = (event) => {
  drag = { x: event.clientX, y: event.clientY, from: view, moved: false };
};
canvas.onpointermove = (event) => {
  if (event.buttons === 0) drag = null;
  if (drag && Math.hypot(event.clientX - drag.x, event.clientY - drag.y) > 3) drag.moved = true;
  const next = drag?.moved ? null : thingAt(event.offsetX, event.offsetY);
  const changed = next?.buffer !== hovered?.buffer || next?.launch !== hovered?.launch;
  hovered = next;
  showTip(event);
  if (drag?.moved) {
    const { perLaunch, perByte } = layout();
    const { left, right, low, high } = drag.from;
    look(left - (event.clientX - drag.x) / perLaunch, right - left, low + (event.clientY - drag.y) / perByte, high - low);
  } else if (changed) {
    draw();
  }
};
canvas.onpointerleave = (event) => {
  hovered = null;
  showTip(event);
  draw();
};
canvas.onclick = (event) => {
  if (!drag?.moved) pick(Math.floor(layout().launchAt(event.offsetX)));
};
canvas.onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step) pick(cursor + step);
};
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const at = layout();
  const factor = 2 ** clamp((event.deltaY || event.deltaX) / 300, -1, 1);
  const zoomed = (from, to, fixed, by, least, most) => {
    const size = clamp((to - from) * by, Math.min(least, most), most);
    return [fixed - ((fixed - from) * size) / (to - from), size];
  };
  look(...zoomed(view.left, view.right, at.launchAt(event.offsetX), factor, 8, variant.width),
    ...zoomed(view.low, view.high, at.offsetAt(event.offsetY), event.shiftKey ? 1 : factor, 256, variant.height));
}, { passive: false });
byId("reset").onclick = lookAtAll;
byId("search").oninput = search;
byId("variant").onchange = (event) => show(event.target.selectedIndex);

byId("variant").append(...plan.variants.map((each) => element("option", {}, each.title)));
showMemory();
show(0);
new ResizeObserver(draw).observe(canvas);
matchMedia("(prefers-color-scheme: dark)").onchange = draw;
