// The report page in the browser. data.py builds `data`. Users' text is only ever set as text.
"use strict";

const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const ROWS_AT_A_TIME = 50, BAND_POINTS = 120, MISSING = 65535;

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function cellOf(title, ...children) {
  const cell = make("td", {}, ...children);
  cell.dataset.title = title;
  return cell;
}

const button = (text, onclick, className = "") => make("button", { type: "button", onclick, className }, text);
const fill = (select, options) => select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
const range = count => [...Array(count).keys()];
// Plotly reads tags in a label, and %{...} in some.
const plain = text => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%{", "% {");

// ---- Tables. One that is too wide for the window becomes a card for each row.

const NARROW = matchMedia("(max-width: 720px)"), LONG_CELL = 28;

function fit(holder) {
  if (NARROW.matches) return holder.classList.add("cards");
  const { scrollTop } = holder;
  holder.classList.remove("cards");
  holder.classList.toggle("cards", holder.scrollWidth > holder.clientWidth);
  holder.scrollTop = scrollTop;
}

function fitTables() {
  for (const holder of document.querySelectorAll(".scroll")) fit(holder);
}

// A parameter's name may wrap between its words.
const breakable = title => make("span", {}, ...title.split(/(?<=[._])/).flatMap(word => [make("wbr"), word]).slice(1));

// ---- Runs and their curves.

let pointsSoFar = 0;
const runs = data.runs.config.map((_, index) => {
  const run = Object.fromEntries(Object.entries(data.runs).map(([name, values]) => [name, values[index]]));
  const first = pointsSoFar;
  pointsSoFar += data.curves.counts[index];
  return { ...run, index, first, last: pointsSoFar, isBroken: run.status === "diverged" || run.status === "failed" };
});
const runsOf = data.rows.map(() => []);
for (const run of runs) runsOf[run.config].push(run);

const decoded = new Map();
function valuesOf(run, name) {
  if (!decoded.has(name)) {
    const bytes = text => Uint8Array.from(atob(text), letter => letter.charCodeAt(0)).buffer;
    const { ends, points } = data.curves.columns[name];
    decoded.set(name, [new Float32Array(bytes(ends)), new Uint16Array(bytes(points))]);
  }
  const [ends, points] = decoded.get(name), [low, high] = ends.subarray(2 * run.index);
  return Array.from(points.subarray(run.first, run.last), p => p === MISSING ? NaN : low + (high - low) * p / (MISSING - 1));
}

function curveOf(run) {
  const x = valuesOf(run, byId("by").value), y = valuesOf(run, byId("column").value);
  return { x: x.filter((_, at) => isFinite(y[at])), y: y.filter(isFinite) };
}

function valueAt({ x, y }, place) {
  const after = x.findIndex(each => each >= place);
  if (after <= 0) return y.at(after);
  return y[after - 1] + (y[after] - y[after - 1]) * (place - x[after - 1]) / (x[after] - x[after - 1]);
}

function interquartileMean(sorted) {
  const cut = Math.floor(sorted.length / 4), middle = sorted.slice(cut, sorted.length - cut);
  return middle.reduce((sum, each) => sum + each) / middle.length;
}

// ---- Charts.

const LAYOUT = { margin: { t: 24, r: 16, b: 44, l: 52 }, font: { family: "system-ui, sans-serif" } };

// Plotly would give a value that never changes an axis from one below it to one above, whatever its size.
function withFlatRange(traces, layout, letter) {
  const axis = layout[`${letter}axis`] ?? {}, values = traces.flatMap(trace => trace.type === "bar" ? [] : trace[letter]).filter(each => each !== null);
  const [first] = values, isFlat = values.length && values.every(each => typeof each === "number" && Math.abs(each - first) <= 1e-9 * Math.abs(first));
  if (!isFlat || axis.range) return axis;
  return { ...axis, range: first ? [first - Math.abs(first) / 10, first + Math.abs(first) / 10] : [-0.05, 1] };
}

// A file system takes only some letters, and few of them. Figures whose names then agree are numbered.
const savedAs = new Map();
function fileName(words) {
  const name = [data.name, ...words].map(word => word.replace(/[^\p{L}\p{N}_.-]+/gu, "_").match(/^.{0,32}/u)[0]).join("-");
  let short = [...name];
  while (new Blob(short).size > 190) short = short.slice(0, -1);
  const stem = short.join(""), alike = savedAs.get(stem.toLowerCase()) ?? [], key = JSON.stringify(words);
  if (!alike.includes(key)) savedAs.set(stem.toLowerCase(), [...alike, key]);
  const place = savedAs.get(stem.toLowerCase()).indexOf(key);
  return place ? `${stem}-${place + 1}` : stem;
}

// Returns a function that draws into the new figure. Of what it takes, `words` name a saved file, `onPaper`
// changes that file's layout, and `ifEmpty` stands in for a chart with no traces.
function addFigure(parent) {
  const plot = make("div"), message = make("p", { className: "note empty", role: "status" });
  let drawn;
  const save = format => button(`Save ${format.toUpperCase()}`, () => {
    const layout = { ...structuredClone(plot.layout), height: drawn.layout.height, ...drawn.onPaper };
    const traces = plot.data.map(trace => ({ ...trace, name: trace.meta ?? trace.name }));
    const size = { width: 800, height: layout.height, scale: format === "png" ? 3 : 1 };
    Plotly.downloadImage({ data: traces, layout }, { format, filename: fileName(drawn.words), ...size });
  });
  const buttons = [save("svg"), save("png")];
  // Plotly takes a finger's move for a zoom. A tap still reaches it, as a click.
  plot.addEventListener("touchstart", event => event.stopPropagation(), { capture: true, passive: true });
  parent.append(make("figure", {}, plot, message, make("figcaption", {}, ...buttons)));
  return figure => {
    const { data: traces, layout: { height, ...layout }, ifEmpty = "" } = drawn = figure, isEmpty = !traces.length;
    // On a resize Plotly takes the size of this element, so that must not come from the chart within it.
    plot.style.height = `${height}px`;
    message.textContent = isEmpty ? ifEmpty : "";
    for (const each of buttons) each.disabled = isEmpty;
    for (const letter of "xy") layout[`${letter}axis`] = isEmpty ? { visible: false } : withFlatRange(traces, layout, letter);
    return Plotly.react(plot, traces, { ...LAYOUT, ...layout, autosize: true }, { responsive: true, displayModeBar: false });
  };
}

// ---- The learning curves. `chosen` gives each config that is drawn its colour's number.

const chosen = new Map(range(Math.min(data.rows.length, 5)).map(config => [config, config]));
const colourOf = config => data.colours[chosen.get(config) % data.colours.length];
// Once the colours are used up, they come round again in another style.
const roundOf = config => Math.floor(chosen.get(config) / data.colours.length) % 3;
const labelOf = config => `${config + 1}. ${data.labels[config]}`;
const drawCurves = addFigure(byId("curves"));
// A trace's `meta` is its name in a saved figure, where a long one must wrap.
const named = text => ({ name: plain(text), meta: text.match(/.{1,90}(?:, |$)|.{1,90}/gu).map(plain).join("<br>") });

function bandTraces(config, curves, line) {
  const first = Math.min(...curves.map(each => each.x[0])), last = Math.max(...curves.map(each => each.x.at(-1)));
  const x = first === last ? [first] : range(BAND_POINTS).map(at => first + (last - first) * at / (BAND_POINTS - 1));
  const seeds = x.map(place => curves.map(curve => valueAt(curve, place)).sort((a, b) => a - b));
  const outline = { x: [...x, ...x.toReversed()], y: [...seeds.map(each => each[0]), ...seeds.map(each => each.at(-1)).reverse()] };
  return [
    { ...outline, mode: "lines", fill: "toself", fillcolor: `${line.color}22`, line: { width: 0 }, showlegend: false, hoverinfo: "skip" },
    { x, y: seeds.map(interquartileMean), mode: x[1] ? "lines" : "markers", line, ...named(labelOf(config)) },
  ];
}

// A seed has its own dashes and symbol. Their counts share no factor, so thirty seeds pass before a pair returns.
const SEEDS = [...new Set(data.runs.seed)].sort((a, b) => a - b);
const DASHES = ["solid", "9px,5px", "2px,3px", "10px,3px,2px,3px", "18px,5px", "5px,9px"];
const SYMBOLS = [["circle", "●"], ["square", "■"], ["diamond", "◆"], ["triangle-up", "▲"], ["triangle-down", "▼"]];

function lookOf(seed) {
  const place = SEEDS.indexOf(seed), [symbol, letter] = SYMBOLS[place % SYMBOLS.length];
  return { dash: DASHES[place % DASHES.length], symbol, letter };
}

function keyOf(seed) {
  const { dash, letter } = lookOf(seed), [sample, line] = ["svg", "line"].map(tag => document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries({ x2: "100%", y1: "50%", y2: "50%" })) line.setAttribute(name, value);
  if (dash !== "solid") line.style.strokeDasharray = dash;
  sample.append(line);
  return make("span", {}, sample, `${letter} seed ${seed}`);
}

function seedTraces(run, curve) {
  const { dash, symbol } = lookOf(run.seed), color = colourOf(run.config);
  const marker = { symbol: symbol + ["", "-open", "-open-dot"][roundOf(run.config)], size: 8, maxdisplayed: 8 };
  const cross = { x: curve.x.slice(-1), y: curve.y.slice(-1), mode: "markers", marker: { symbol: "x", size: 12, color }, showlegend: false, hoverinfo: "skip" };
  const line = { ...curve, mode: "lines+markers", marker, line: { color, dash, width: 1.5 }, ...named(`${labelOf(run.config)}, seed ${run.seed}`) };
  return run.isBroken ? [line, cross] : [line];
}

// The runs of a config that the controls ask for, each with its curve.
function curvesOf(config) {
  const seeds = byId("seeds").value;
  const isWanted = run => seeds === "band" || seeds === "each" ? !run.held_out : run.seed === +seeds;
  const own = runsOf[config].filter(run => run.env === +byId("env").value && isWanted(run));
  return own.map(run => [run, curveOf(run)]).filter(([, curve]) => curve.x.length);
}

function tracesOf(config) {
  const drawn = curvesOf(config), line = { color: colourOf(config), dash: ["solid", "dash", "dot"][roundOf(config)] };
  if (byId("seeds").value !== "band") return drawn.flatMap(([run, curve]) => seedTraces(run, curve));
  return drawn.length ? bandTraces(config, drawn.map(([, curve]) => curve), line) : [];
}

function showCurves() {
  const configs = [...chosen.keys()].sort((a, b) => a - b), traces = configs.flatMap(tracesOf);
  byId("chosen").replaceChildren(...configs.map(config => {
    const chip = button(`${labelOf(config)} ×`, () => choose(config, false));
    chip.style.borderLeftColor = colourOf(config);
    return chip;
  }), ...configs.length > 1 ? [button("Clear", () => choose(null, false), "plain")] : []);
  const apart = byId("seeds").value === "band" ? [] : configs.flatMap(curvesOf).map(([run]) => run.seed);
  byId("key").replaceChildren(...SEEDS.filter(seed => apart.includes(seed)).map(keyOf));
  const axis = text => ({ title: { text: plain(text) }, automargin: true, zeroline: false });
  const [column, by, seeds] = ["column", "by", "seeds"].map(id => byId(id).value), env = data.envs[byId("env").value];
  const layout = { xaxis: axis(by === "steps" ? "env steps" : by), yaxis: axis(column), height: 420, showlegend: false, hoverlabel: { namelength: -1 } };
  const height = 440 + 20 * traces.flatMap(trace => trace.meta?.split("<br>") ?? []).length;
  const onPaper = { showlegend: true, legend: { y: -0.15, x: 0, yanchor: "top" }, title: { text: plain(env) }, margin: { t: 44 }, height };
  const ofSeeds = { band: "band", each: "seeds" }[seeds] ?? `seed ${seeds}`, ranks = configs.map(config => config + 1).join(" ");
  const words = ["curves", ...data.envs.length > 1 ? [env] : [], column, `by ${by}`, ofSeeds, `ranks ${ranks}`];
  const where = (isNaN(seeds) ? "" : ` for seed ${seeds}`) + (data.envs.length > 1 ? ` on ${env}` : "");
  const unticked = data.rows.length ? "Tick a config in the ranking to draw its curve." : "No run has begun yet.";
  const ifEmpty = configs.length ? `The ticked configs have no values of ${column}${where}.` : unticked;
  return drawCurves({ data: traces, layout, words, onPaper, ifEmpty });
}

// With null for the config, nothing stays chosen.
function choose(config, isChosen) {
  if (config === null) chosen.clear();
  else if (!isChosen) chosen.delete(config);
  else if (!chosen.has(config)) chosen.set(config, range(chosen.size + 1).find(colour => ![...chosen.values()].includes(colour)));
  for (const box of byId("ranking").querySelectorAll("input")) box.checked = chosen.has(+box.value);
  showCurves();
}

function showRun(run) {
  chosen.clear();
  byId("seeds").value = run.seed;
  byId("env").value = run.env;
  choose(run.config, true);
  byId("choices").scrollIntoView();
}

// ---- A config's own row, opened.

function specOf(config) {
  const [base, changes] = data.specs.changes[config];
  const lines = Object.entries({ ...data.specs.bases[base], ...changes }).map(([key, text]) => `${key}:${text}\n`);
  return (data.specs.schedules?.[config] ?? "") + lines.join("");
}

function runTable(config) {
  const cells = run => ({
    seed: button(`${run.seed}${run.held_out ? " (held out)" : ""}`, () => showRun(run), "plain link"),
    ...data.envs.length > 1 && { env: data.envs[run.env] },
    status: run.status,
    [run.isBroken ? "at step" : "steps trained"]: run.steps.toLocaleString("en"),
    ...Object.fromEntries(Object.entries(data.results).map(([title, texts]) => [title, texts[run.index]])),
    cause: data.causes[run.cause] ?? "",
  });
  const titles = ["seed", ...data.envs.length > 1 ? ["env"] : [], "status", "steps trained", ...Object.keys(data.results), "cause"];
  const rows = runsOf[config].toSorted((a, b) => b.isBroken - a.isBroken || a.env - b.env).map(run =>
    make("tr", { className: run.isBroken ? "broken" : "" }, ...Object.entries(cells(run)).map(entry => cellOf(...entry))));
  return make("table", {}, make("thead", {}, make("tr", {}, ...titles.map(title => make("th", {}, title)))), make("tbody", {}, ...rows));
}

function openedRow(config) {
  const text = make("pre", {}, specOf(config));
  const copy = button(data.specs.schedules ? "Copy the population's spec" : "Copy as a spec", () => {
    getSelection().selectAllChildren(text);
    // Unlike navigator.clipboard, this also works on a page that is served without https.
    copy.textContent = document.execCommand("copy") ? "Copied" : "Selected: copy it now";
  });
  const content = make("div", {}, runTable(config), make("div", {}, copy, text));
  return make("tr", {}, make("td", { className: "opened", colSpan: data.header.length + 1 }, content));
}

// ---- The ranking.

const opened = new Set(), tests = [];
let order = range(data.rows.length), limit = ROWS_AT_A_TIME;
const rankedClass = title => title.endsWith("*") ? "ranked" : "";

function toggle(config, row) {
  if (opened.delete(config)) row.nextSibling.remove();
  else {
    opened.add(config);
    row.after(openedRow(config));
  }
  fit(byId("ranking").parentElement);
  if (opened.has(config)) row.nextSibling.scrollIntoView({ block: "nearest" });
  row.querySelector("button").ariaExpanded = opened.has(config);
}

function rowsOf(config) {
  const row = make("tr"), open = () => toggle(config, row), broken = runsOf[config].some(run => run.isBroken);
  const box = make("input", { type: "checkbox", autocomplete: "off", value: config, checked: chosen.has(config), ariaLabel: `Draw rank ${config + 1}` });
  box.onchange = () => choose(config, box.checked);
  const cells = data.header.map((title, at) => {
    const text = data.rows[config][at], isMark = title === "status" && broken && at === data.header.length - 1;
    const content = at === 1 ? button(text, open, "plain link") : isMark ? button(`⚠ ${text}`, open, "plain broken") : text;
    return Object.assign(cellOf(title, content), { className: text.length > LONG_CELL ? "long" : rankedClass(title) });
  });
  row.append(cellOf("draw", box), ...cells);
  row.querySelector("button").ariaExpanded = opened.has(config);
  return opened.has(config) ? [row, openedRow(config)] : [row];
}

function showRanking() {
  const passing = order.filter(config => tests.every(test => test(config)));
  byId("ranking").tBodies[0].replaceChildren(...passing.slice(0, limit).flatMap(rowsOf));
  const [shown, found, all] = [Math.min(limit, passing.length), passing.length, order.length].map(count => count.toLocaleString("en"));
  byId("count").textContent = `${shown} of ${found} configs${found === all ? "" : ` that pass the filters; ${all} in all`}`;
  byId("more").hidden = passing.length <= limit;
  fit(byId("ranking").parentElement);
}

// Numbers sort as numbers and text as text; a cell with no value stays last either way.
function sortBy(column, header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentElement.children) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const texts = data.rows.map(row => row[column]), numbers = texts.map(text => column === 1 ? NaN : parseFloat(text.replaceAll(",", "")));
  order = range(texts.length).sort((a, b) => {
    if (texts[a] === "-" || texts[b] === "-") return (texts[a] === "-") - (texts[b] === "-");
    return sign * (isNaN(numbers[a] - numbers[b]) ? texts[a].localeCompare(texts[b]) : numbers[a] - numbers[b]);
  });
  showRanking();
}

function addFilter({ name, values, options }) {
  if (options) {
    const select = make("select");
    fill(select, [["", "any"], ...options.map((text, code) => [code, text]).sort((a, b) => parseFloat(a[1]) - parseFloat(b[1]) || a[1].localeCompare(b[1]))]);
    tests.push(config => select.value === "" || values[config] === +select.value);
    return make("label", {}, name, select);
  }
  const [low, high] = ["from", "to"].map(end => make("input", { type: "number", step: "any", placeholder: end, ariaLabel: `${name} ${end}` }));
  const holds = (input, test) => config => input.value === "" || (values[config] !== null && test(values[config], +input.value));
  tests.push(holds(low, (value, end) => value >= end), holds(high, (value, end) => value <= end));
  return make("label", {}, name, low, high);
}

function setUpRanking() {
  const headers = data.header.map((title, column) => {
    const header = make("th", { className: rankedClass(title), onclick: () => sortBy(column, header) }, button(breakable(title), null, "plain"));
    if (rankedClass(title)) header.title = "The ranking follows this column";
    return header;
  });
  byId("ranking").tHead.rows[0].append(make("th", {}, "draw"), ...headers);
  const statuses = new Set([...data.statuses, ...data.runs.status]), status = byId("status");
  fill(status, [["", "any"], ...[...statuses].sort().map(each => [each, each])]);
  // A config is found by a run that broke, also where its other seeds finished.
  const hasStatus = config => data.statuses[config] === status.value || runsOf[config].some(run => run.isBroken && run.status === status.value);
  tests.push(config => !status.value || hasStatus(config), config => {
    const wanted = byId("find").value.trim().toLowerCase();
    return `${config + 1}` === wanted || data.rows[config][1].startsWith(wanted);
  });
  byId("filters").append(...data.filters.map(addFilter));
  byId("filters").oninput = () => { limit = ROWS_AT_A_TIME; showRanking(); };
  byId("more").onclick = () => { limit *= 4; showRanking(); };
  showRanking();
}

function setUpCurves() {
  fill(byId("column"), data.curves.names.slice(2).map(name => [name, name]));
  fill(byId("seeds"), [["band", "as a band"], ["each", "one by one"], ...SEEDS.map(seed => [seed, `seed ${seed}`])]);
  fill(byId("env"), data.envs.map((name, index) => [index, name]));
  byId("env").parentElement.hidden = data.envs.length < 2;
  byId("choices").onchange = showCurves;
  return showCurves();
}

// The ranking and the curves answer at once, and each further chart is drawn in a turn of its own.
async function start() {
  for (const form of document.forms) form.onsubmit = event => event.preventDefault();
  setUpRanking();
  fitTables();
  addEventListener("resize", fitTables);
  await setUpCurves();
  const waiting = Object.entries(data.charts).flatMap(([key, figures]) => figures.map(figure => [addFigure(byId(key)), { ...figure, words: [key, ...figure.parameter ? [figure.parameter] : []] }]));
  for (const [draw, figure] of waiting) {
    await new Promise(resolve => setTimeout(resolve));
    await draw(figure);
  }
  document.body.dataset.drawn = "all";
}

start();
