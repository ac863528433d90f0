// Draws status.json. Peers' words only ever become text nodes and title attributes.
"use strict";

const POLL_MS = 1000;
const MOST_ROWS = 500;
const PHASES = ["matchmaking", "transfer", "commit"];
const TONES = {
  training: "good", averaging: "accent", loading: "accent", waiting: "warning", unreachable: "problem",
};

const view = { overview: null, run: null, sort: null, descending: false, chart: null, asking: false };
const $ = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const pill = (text, tone) => element("span", `pill ${tone ?? "quiet"}`, text);
const cell = (className, ...children) => element("td", className, ...children);
const clipped = (className, text, title = text) => Object.assign(cell(`clip ${className}`, text), { title });
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function number(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-4)) return value.toExponential(1);
  const options = size >= 10 ** digits ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits };
  return value.toLocaleString("en", options);
}

function duration(seconds) {
  if (seconds == null) return "–";
  return seconds < 1 ? `${number(seconds * 1000, 2)} ms` : `${number(seconds, 2)} s`;
}

function ago(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${number(Math.round(seconds / 3600))} h`;
}

// Redrawing what has not changed would drop the reader's selection.
function fill(parent, children) {
  const same = (child, index) => child.isEqualNode(parent.children[index]);
  if (children.length !== parent.children.length || !children.every(same)) parent.replaceChildren(...children);
}

function showEither(content, placeholder, filled) {
  $(content).hidden = !filled;
  $(placeholder).hidden = filled;
}

function tile(id, value, note, tone = "") {
  $(id).querySelector("b").textContent = value;
  Object.assign($(id).querySelector("p"), { textContent: note, className: tone });
}

function drawHeader(overview, run) {
  $("address").textContent = overview.address ?? "";
  $("version").textContent = `zswarm ${overview.version}`;
  fill($("runs"), overview.runs.map(({ id }) => new Option(id, id)));
  $("runs").value = run?.id ?? "";
  $("runs").hidden = overview.runs.length < 2;
  $("run-name").textContent = overview.runs.length === 1 ? run.id : "";
  document.title = run ? `step ${number(run.step)} · ${run.id} · zswarm` : "zswarm";
}

// Compares the newest tenth of the curve with the tenth that lies half a curve back.
function trend(curve) {
  const width = Math.max(1, Math.floor(curve.length / 10));
  const mean = (points) => points.reduce((sum, [, loss]) => sum + loss, 0) / points.length;
  const from = Math.floor((curve.length - width) / 2);
  const before = mean(curve.slice(from, from + width));
  const change = (mean(curve.slice(-width)) - before) / Math.abs(before || 1);
  const since = `since step ${number(curve[from][0])}`;
  if (Math.abs(change) < 0.01) return [`flat ${since}`, ""];
  const percent = number(Math.abs(change) * 100, 2);
  return change < 0 ? [`↓ ${percent}% ${since}`, "good"] : [`↑ ${percent}% ${since}`, "warning"];
}

function drawTiles({ peers }, run) {
  const counts = new Map();
  for (const { state } of peers) counts.set(state, (counts.get(state) ?? 0) + 1);
  const states = [...counts].sort((a, b) => b[1] - a[1]).map(([state, count]) => `${count} ${state}`);
  tile("tile-peers", number(peers.length), states.join(" · "));

  const progress = $("tile-step").querySelector("progress");
  progress.hidden = !run?.target;
  if (run?.target) progress.value = Math.min(run.samples / run.target, 1);
  const gathered = run && `${number(run.samples)}${run.target ? ` of ${number(run.target)}` : ""}`;
  tile("tile-step", number(run?.step), run ? `${gathered} samples toward the next` : "no optimizer yet");

  const curve = run?.curve ?? [];
  tile("tile-loss", number(curve.at(-1)?.[1], 4), ...(curve.length > 1 ? trend(curve) : [""]));
  const others = Object.entries(run?.metrics ?? {}).filter(([name]) => name !== "loss").slice(0, 3);
  const notes = run ? [`from ${plural(run.peers, "peer")}`, ...others.map(([k, v]) => `${k} ${number(v)}`)] : [];
  tile("tile-speed", number(run?.samples_per_second), notes.join(" · "));
}

function drawFindings({ findings, peers, address }) {
  const rows = findings.map(({ kind, severity, cause, remedy }) => {
    const [headline, ...detail] = cause.split("\n");
    const row = element("li", "", pill(kind, severity), element("p", "", headline));
    if (detail.length) row.append(element("p", "detail", detail.join("\n")));
    if (remedy) row.append(element("p", "quiet", remedy));
    return row;
  });
  if (!rows.length && peers.every(({ state }) => state === "ready")) {
    const invitation = address ? ["Nobody trains yet. Join with ", element("code", "", `zswarm.Swarm("${address}")`)] : ["Nobody trains yet."];
    rows.push(element("li", "", pill("empty"), element("p", "", ...invitation)));
  } else if (!rows.length) {
    rows.push(element("li", "", pill("all well", "good"), element("p", "", "Nobody is slow, waiting or unreachable.")));
  }
  fill($("findings"), rows);
}

function makeChart(logarithmic) {
  const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(name);
  const axis = { stroke: colour("--quiet"), grid: { stroke: colour("--line"), width: 1 }, ticks: { show: false } };
  const read = ({ cursor: { idx }, data }) => {
    $("reading").textContent = idx == null ? "" : `step ${number(data[0][idx])}: ${number(data[1][idx], 4)}`;
  };
  const labels = (_, ticks) => ticks.map((tick) => (tick == null ? "" : number(tick, 4)));
  const steps = Array.from({ length: 19 }, (_, power) => [1, 2, 5].map((n) => n * 10 ** power)).flat();
  return new uPlot({
    width: $("chart").clientWidth, height: $("chart").clientHeight,
    legend: { show: false }, cursor: { y: false, drag: { x: false } },
    scales: { x: { time: false }, y: { distr: logarithmic ? 3 : 1 } },
    axes: [{ ...axis, size: 30, incrs: steps }, { ...axis, size: 56, values: labels }],
    series: [{}, { stroke: colour("--accent"), width: 2, fill: "#5b6cf018" }],
    hooks: { setCursor: [read] },
  }, [[], []], $("chart"));
}

function drawCurve(run) {
  const logarithmic = $("log").checked;
  const curve = (run?.curve ?? []).filter(([, loss]) => !logarithmic || loss > 0);
  showEither("chart", "no-curve", curve.length > 0);
  if (!curve.length) return;
  view.chart ??= makeChart(logarithmic);
  view.chart.setData([curve.map(([step]) => step), curve.map(([, loss]) => loss)]);
}

function drawRounds({ rounds, runs, peers }, run) {
  const of = (owner, { prefix }) => prefix.startsWith(`${owner.id}/`);
  const shown = rounds.filter((round) => (run && of(run, round)) || !runs.some((other) => of(other, round)));
  const total = ({ phases }) => PHASES.reduce((sum, phase) => sum + phases[phase], 0);
  const longest = Math.max(...shown.map(total), 1e-9);
  const slow = new Set(peers.filter((peer) => peer.slow).map(({ id }) => id));
  showEither("timeline", "no-rounds", shown.length > 0);
  fill($("rounds"), shown.map((round) => {
    const bar = element("div", "bar", ...PHASES.map((phase) => {
      const part = element("i", phase);
      part.style.flexGrow = round.phases[phase] / (total(round) || 1);
      part.title = `${round.prefix}: ${phase} ${duration(round.phases[phase])}`;
      return part;
    }));
    bar.style.width = `${(100 * total(round)) / longest}%`;
    const slowest = clipped(`legend ${slow.has(round.slowest) ? "warning" : ""}`, round.slowest_name ?? "",
      round.slowest ? `${round.slowest_name} was last in ${round.slowest_in}` : "");
    if (round.slowest) slowest.prepend(element("i", round.slowest_in));
    const retries = round.attempts > 1 ? [pill(`${round.attempts} attempts`, "problem"), " "] : [];
    return element("tr", "", cell("n quiet", ago(round.age)), cell("n", String(round.members)),
      cell("bars", bar), cell("n", ...retries, duration(total(round))), slowest);
  }));
}

function speedCell(peer, fastest) {
  const filled = element("i");
  filled.style.width = `${(100 * peer.samples_per_second) / fastest}%`;
  if (peer.samples_per_second == null) return cell("n", "–");
  return cell("n", number(peer.samples_per_second), element("span", "speed", filled));
}

function stateCell(peer) {
  const made = cell("", pill(peer.state, TONES[peer.state]), ...(peer.slow ? [pill("slow", "warning")] : []));
  return Object.assign(made, { title: peer.waiting });
}

const COLUMNS = [
  ["name", "Name", "", (peer) => clipped("name", peer.name, `${peer.name}\n${peer.id}\nzswarm ${peer.version ?? "?"}`)],
  ["mode", "Mode", "", (peer) => cell("quiet", peer.mode)],
  ["state", "State", "", stateCell],
  ["step", "Step", "n", (peer) => Object.assign(cell("n", number(peer.step)), { title: peer.run ?? "" })],
  ["samples_per_second", "Samples/s", "n", speedCell],
  ["loss", "Loss", "n", (peer) => cell("n", number(peer.loss, 4))],
  ["bandwidth", "Mbit/s", "n", (peer) => cell("n", number(peer.bandwidth))],
  ["round_trip", "Round trip", "n", (peer) => cell("n", duration(peer.round_trip))],
  ["address", "Address", "", (peer) => clipped("quiet", peer.address ?? "–")],
];

// Unless the reader sorts by a column, whoever needs attention comes first.
function comparePeers(a, b) {
  if (view.sort === null) {
    const urgency = (peer) => (peer.state === "unreachable" ? 2 : Number(peer.slow));
    return urgency(b) - urgency(a);
  }
  const [x, y] = [a[view.sort], b[view.sort]];
  if (x == null || y == null) return (x == null) - (y == null);
  const order = typeof x === "string" ? x.localeCompare(y, "en", { numeric: true }) : x - y;
  return view.descending ? -order : order;
}

function drawPeers({ peers }) {
  const wanted = $("filter").value.trim().toLowerCase();
  const words = (peer) => [peer.name, peer.mode, peer.state, peer.run, peer.address, peer.slow ? "slow" : ""];
  const shown = peers.filter((peer) => words(peer).join(" ").toLowerCase().includes(wanted)).sort(comparePeers);
  const fastest = peers.reduce((most, peer) => Math.max(most, peer.samples_per_second), 1e-9);
  const rows = shown.slice(0, MOST_ROWS).map((peer) =>
    element("tr", peer.slow ? "slow" : "", ...COLUMNS.map(([, , , draw]) => draw(peer, fastest))));
  if (shown.length > MOST_ROWS) {
    const rest = cell("quiet", `${shown.length - MOST_ROWS} more: filter or sort to see them.`);
    rows.push(element("tr", "", Object.assign(rest, { colSpan: COLUMNS.length })));
  }
  fill($("peers"), rows);
}

function drawEvents({ events }) {
  showEither("log-book", "no-events", events.length > 0);
  fill($("events"), events.map(({ age, failure, text, seen_by: seenBy }) =>
    element("tr", "", cell("n quiet", `${ago(age)} ago`), cell(failure ? "text problem" : "text", text),
      clipped("quiet", `seen by ${seenBy[0]}${seenBy.length > 1 ? " and others" : ""}`, seenBy.join(", ")))));
}

function draw() {
  const { overview } = view;
  if (!overview) return;
  const run = overview.runs.find(({ id }) => id === view.run) ?? overview.runs[0];
  drawHeader(overview, run);
  drawTiles(overview, run);
  drawFindings(overview);
  drawCurve(run);
  drawRounds(overview, run);
  drawPeers(overview);
  drawEvents(overview);
}

// A hidden tab asks nothing, so the node asks its peers nothing.
async function poll() {
  setTimeout(poll, POLL_MS);
  if (document.hidden || view.asking) return;
  view.asking = true;
  let live = false;
  try {
    const response = await fetch("status.json", { signal: AbortSignal.timeout(15000) });
    if (response.ok) [view.overview, live] = [await response.json(), true];
  } catch {
    // The header says so.
  }
  view.asking = false;
  document.body.classList.toggle("stale", !live);
  const textContent = live ? "live" : "the node does not answer";
  Object.assign($("pulse"), { textContent, className: `pill ${live ? "good" : "problem"}` });
  draw();
}

for (const [key, title, className] of COLUMNS) {
  const heading = element("th", className, element("button", "", title));
  heading.addEventListener("click", () => {
    view.descending = view.sort === key && !view.descending;
    view.sort = key;
    for (const other of $("columns").children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", view.descending ? "descending" : "ascending");
    draw();
  });
  $("columns").append(heading);
}
$("filter").addEventListener("input", draw);
$("runs").addEventListener("change", () => {
  view.run = $("runs").value;
  draw();
});
$("log").addEventListener("change", () => {
  view.chart?.destroy();
  view.chart = null;
  draw();
});
new ResizeObserver(() => {
  const { clientWidth: width, clientHeight: height } = $("chart");
  if (width) view.chart?.setSize({ width, height });
}).observe($("chart"));
poll();
