// Draws status.json, and says when that is stale.
"use strict";

const POLL_MS = 1000;
const STALE_MS = 4000;
const MOST_ROWS = 500;
const OLD_SECONDS = 5; // from which a figure is shown with its age
const PHASES = ["matchmaking", "transfer", "commit"];
const TONES = {
  training: "good", finished: "accent", averaging: "accent", loading: "accent", evaluating: "accent",
  waiting: "warning", silent: "warning", abandoned: "warning", stale: "warning",
  stalled: "problem", unreachable: "problem",
};

const view = {
  overview: null,
  heardAt: 0, // when `overview` came
  trouble: "", // why there is no newer one
  askedAt: null, // while a request is open
  run: new URLSearchParams(location.search).get("run"),
  sort: null,
  descending: false,
  chart: new Chart($("chart"), $("reading")),
  cards: new Map(), // of the other reported numbers, by name
};

const lifeOf = (run) => (run.stale ? "stale" : run.life);
const isStale = () => view.trouble !== "" || Date.now() - view.heardAt > STALE_MS;

function chooseRun(id) {
  view.run = id;
  history.replaceState(null, "", `?${new URLSearchParams({ run: id })}`);
}

function tile(id, value, note, tone = "") {
  setText($(id).querySelector("b"), value, tone === "problem" ? tone : "");
  setText($(id).querySelector("p"), note, tone);
}

function drawHeader({ address, version, runs }, run) {
  setText($("address"), address ?? "");
  setText($("version"), `zswarm ${version}`);
  fill($("runs"), runs.map((each) => new Option(`${each.id} (${lifeOf(each)})`, each.id)));
  $("runs").value = run?.id ?? "";
  $("runs").hidden = runs.length < 2;
  setText($("run-name"), runs.length === 1 ? run.id : "");
  const state = isStale() ? "stale" : run && `${lifeOf(run)} · step ${count(run.step)}`;
  document.title = [state, run?.id, "zswarm"].filter(Boolean).join(" · ");
}

function drawFreshness() {
  const stale = isStale();
  const seconds = (Date.now() - view.heardAt) / 1000;
  const overdue = view.askedAt !== null && Date.now() - view.askedAt > POLL_MS;
  const trouble = view.trouble || (overdue ? "the node does not answer" : "waiting for the node");
  document.body.classList.toggle("stale", stale);
  setText($("pulse"), stale ? trouble : "live", `pill ${stale ? "problem" : "good"}`);
  $("stale").hidden = !stale || !view.overview;
  setText($("stale"), `Stale: ${trouble}. All below is as it was ${ago(seconds)} ago.`);
}

function drawLife(run) {
  $("life").hidden = !run;
  if (!run) return;
  const life = lifeOf(run);
  setText($("life").querySelector(".pill"), isStale() ? `was ${run.life}` : life, `pill ${isStale() ? "quiet" : TONES[life]}`);
  const missing = run.id === view.run ? "" : `No run '${view.run}' is known here, so this is '${run.id}'. `;
  const dated = run.life !== "training" && run.since_advance != null && !isStale();
  setText($("summary"), missing + run.summary + (dated ? ` Last advance: ${clockTime(run.since_advance)}.` : ""));
  const parts = [
    run.done != null && `${Math.floor(100 * run.done)}% done`,
    run.max_steps && `step ${count(run.step)} of ${count(run.max_steps)}`,
    run.epoch != null && `${run.epoch.toFixed(2)}${run.epochs ? ` of ${run.epochs}` : ""} epochs`,
    run.time_left != null && `about ${ago(run.time_left)} left`,
  ].filter(Boolean);
  $("end").hidden = !parts.length;
  Object.assign($("end").querySelector("progress"), { hidden: run.done == null, value: run.done ?? 0 });
  setText($("end").querySelector("p"), parts.join(" · "));
}

// Compares the newest tenth of the curve with the tenth that lies half a curve back.
function trend(curve) {
  const width = Math.max(1, Math.floor(curve.length / 10));
  const mean = (points) => points.reduce((sum, [, loss]) => sum + loss, 0) / points.length;
  const from = Math.floor((curve.length - width) / 2);
  const before = mean(curve.slice(from, from + width));
  const change = (mean(curve.slice(-width)) - before) / Math.abs(before || 1);
  const since = `since step ${count(curve[from][0])}`;
  if (Math.abs(change) < 0.01) return [`flat ${since}`, ""];
  const percent = number(Math.abs(change) * 100, 2);
  return change < 0 ? [`↓ ${percent}% ${since}`, "good"] : [`↑ ${percent}% ${since}`, "warning"];
}

// A reported number as [figure, note, tone]. NaN takes the place of the last finite value.
function describe(reading, curve) {
  if (!reading) return ["–", ""];
  const [step, last] = curve.at(-1) ?? [];
  const age = reading.age > OLD_SECONDS ? `reported ${ago(reading.age)} ago` : "";
  const note = (text) => [text, age].filter(Boolean).join(" · ");
  if (reading.not_finite) {
    const finite = last == null ? "never finite" : `last finite: ${number(last, 4)} at step ${count(step)}`;
    return [NOT_FINITE[reading.not_finite], note(finite), "problem"];
  }
  if (reading.name !== "loss") return [number(reading.value ?? last, 4), age];
  const [change, tone] = curve.length > 1 ? trend(curve) : ["", ""];
  return [number(last ?? reading.value, 4), note(change), age ? "" : tone];
}

function drawTiles({ peers }, run) {
  const counts = new Map();
  for (const { state } of peers) counts.set(state, (counts.get(state) ?? 0) + 1);
  const states = [...counts].sort((a, b) => b[1] - a[1]).map(([state, many]) => `${many} ${state}`);
  tile("tile-peers", count(peers.length), states.join(" · "));

  const going = run?.peers > 0 && run.life !== "finished";
  const progress = $("tile-step").querySelector("progress");
  progress.hidden = !(going && run.target);
  if (!progress.hidden) progress.value = Math.min(run.samples / run.target, 1);
  let note = run ? `${count(run.total_samples)} samples in all` : "no optimizer yet";
  if (going) note = `${number(run.samples)}${run.target ? ` of ${number(run.target)}` : ""} samples toward the next`;
  tile("tile-step", count(run?.step), note);

  tile("tile-loss", ...describe(run?.readings.find(({ name }) => name === "loss"), run?.curve));
  const source = going ? `from ${plural(run.peers, "peer")}` : run ? "nobody trains" : "";
  tile("tile-speed", going ? number(run.samples_per_second) : "–", run?.stale ? "" : source);
}

const nobodyTrains = ({ runs, rounds, peers }) =>
  !runs.length && !rounds.length && peers.every(({ state }) => state === "ready" || state === "idle");

// What to say when there is no finding, as [label, tone, sentence].
function verdict(overview, run) {
  if (isStale() || overview.health === "stale") return ["stale", "warning", "How the swarm is doing now is not known."];
  if (overview.health === "well") {
    const own = !run || run.life === "training";
    return own ? ["all well", "good", "It advances, and nobody is slow, idle or unreachable."] : null;
  }
  if (run) return null;
  if (!nobodyTrains(overview)) return ["quiet", "quiet", "No round has ended lately."];
  return ["empty", "quiet", overview.catching_up ? "The node has just started. No trainer has found it yet." : "Nobody trains yet."];
}

function drawFindings(overview, run) {
  const rows = overview.findings.map(({ kind, severity, cause, remedy }) => {
    const [headline, ...detail] = cause.split("\n");
    const row = element("li", "", pill(kind, severity), element("p", "", headline));
    if (detail.length) row.append(element("p", "detail", detail.join("\n")));
    if (remedy) row.append(element("p", "quiet", remedy));
    return row;
  });
  const [label, tone, sentence] = (!rows.length && verdict(overview, run)) || [];
  if (label) rows.push(element("li", "", pill(label, tone), element("p", "", sentence)));
  fill($("findings"), rows);
  $("findings").hidden = !rows.length;
  $("join").hidden = !nobodyTrains(overview) || !$("join").querySelector("pre").textContent;
}

function drawLoss(run) {
  const logarithmic = $("log").checked;
  const curve = (run?.curve ?? []).filter(([, loss]) => !logarithmic || loss > 0);
  showEither("chart", "no-curve", curve.length > 0);
  if (curve.length) view.chart.draw(curve, logarithmic);
}

function makeCard(name) {
  const [figure, note, readout, plot] = [element("b"), element("p"), element("span", "quiet"), element("div", "plot")];
  const card = element("div", "card", element("div", "title", element("h2", "", name), figure), plot,
    element("div", "title", note, readout));
  $("numbers").append(card);
  return { card, figure, note, chart: new Chart(plot, readout) };
}

function drawNumbers(run) {
  const readings = (run?.readings ?? []).filter(({ name }) => name !== "loss");
  for (const [name, { card, chart }] of view.cards) {
    if (readings.some((reading) => reading.name === name)) continue;
    chart.remove();
    card.remove();
    view.cards.delete(name);
  }
  $("numbers").hidden = !readings.length;
  // All cards first, since each new one narrows the others.
  for (const { name } of readings) if (!view.cards.has(name)) view.cards.set(name, makeCard(name));
  const curves = new Map(Object.entries(run?.curves ?? {}));
  for (const reading of readings) {
    const { figure, note, chart } = view.cards.get(reading.name);
    const curve = curves.get(reading.name) ?? [];
    const [value, text, tone = ""] = describe(reading, curve);
    setText(figure, value, tone);
    setText(note, text, tone || "quiet");
    chart.draw(curve);
  }
}

function drawRounds({ rounds, peers }, run) {
  const shown = rounds.filter((round) => round.run === null || round.run === run?.id);
  const total = ({ phases }) => PHASES.reduce((sum, phase) => sum + phases[phase], 0);
  const longest = Math.max(...shown.map(total), 1e-9);
  const slow = new Set(peers.filter((peer) => peer.slow).map(({ id }) => id));
  showEither("timeline", "no-rounds", shown.length > 0);
  setText($("no-rounds"), run?.step ? "No live peer tells of a round." : "No round yet.");
  fill($("rounds"), shown.map((round) => {
    const bar = element("div", "bar", ...PHASES.map((phase) => {
      const part = element("i", phase);
      part.style.flexGrow = round.phases[phase] / (total(round) || 1);
      part.title = `${round.prefix}: ${phase} ${duration(round.phases[phase])}`;
      return part;
    }));
    bar.style.width = `${(100 * total(round)) / longest}%`;
    const slowest = wrapped(`legend ${slow.has(round.slowest) ? "warning" : ""}`, round.slowest_name ?? "",
      round.slowest ? `${round.slowest_name} was last in ${round.slowest_in}` : "");
    if (round.slowest) slowest.prepend(element("i", round.slowest_in));
    const retries = round.attempts > 1 ? [pill(`${round.attempts} attempts`, "problem"), " "] : [];
    return element("tr", "", cell("n quiet", ago(round.age)), cell("n", String(round.members)),
      cell("bars", bar), cell("n", ...retries, duration(total(round))), slowest);
  }));
}

function speedCell(peer, fastest) {
  if (peer.samples_per_second == null) return cell("n", "–");
  return cell("n", number(peer.samples_per_second), meter(peer.samples_per_second / fastest));
}

function stateCell(peer) {
  const made = cell("state", pill(peer.state, TONES[peer.state]));
  if (peer.slow) made.append(pill("slow", "warning"));
  if (peer.age > OLD_SECONDS) made.append(element("span", "quiet", ` as of ${ago(peer.age)} ago`));
  return Object.assign(made, { title: peer.waiting });
}

function lossCell({ loss, not_finite: { loss: bad } }) {
  return bad ? cell("n problem", NOT_FINITE[bad]) : cell("n", number(loss, 4));
}

const COLUMNS = [
  ["name", "Name", "", (peer) => wrapped("name", peer.name, `${peer.name}\n${peer.id}\nzswarm ${peer.version ?? "?"}`)],
  ["mode", "Mode", "", (peer) => cell("quiet", peer.mode)],
  ["state", "State", "", stateCell],
  ["run", "Run", "", (peer) => wrapped("", peer.run ?? "–")],
  ["step", "Step", "n", (peer) => cell("n", count(peer.step))],
  ["samples_per_second", "Samples/s", "n", speedCell],
  ["loss", "Loss", "n", lossCell],
  ["bandwidth", "Mbit/s", "n", (peer) => cell("n", number(peer.bandwidth))],
  ["round_trip", "Round trip", "n", (peer) => cell("n", duration(peer.round_trip))],
  ["address", "Address", "", (peer) => wrapped("quiet address", peer.address ?? "–")],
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
  // A narrow screen shows each peer as a card, with the labels beside the cells and no empty cell.
  const cellsOf = (peer) => COLUMNS.map(([, title, , draw]) => {
    const made = draw(peer, fastest);
    made.dataset.label = title;
    made.classList.toggle("blank", made.textContent === "–");
    return made;
  });
  const rows = shown.slice(0, MOST_ROWS).map((peer) => element("tr", peer.slow ? "slow" : "", ...cellsOf(peer)));
  if (shown.length > MOST_ROWS) {
    const rest = cell("quiet", `${shown.length - MOST_ROWS} more: filter or sort to see them.`);
    rows.push(element("tr", "", Object.assign(rest, { colSpan: COLUMNS.length })));
  }
  fill($("peers"), rows);
  showEither("roster", "no-peers", rows.length > 0);
  setText($("no-peers"), wanted ? `No peer matches '${$("filter").value.trim()}'.` : "No peer is live.");
}

function drawContributions(run) {
  const counts = run?.contributions;
  $("credit").hidden = !counts?.total_samples;
  if ($("credit").hidden) return;
  setText($("credit").querySelector("span"), `${count(counts.total_samples)} samples, up to step ${count(counts.step)}`);
  const row = (className, { name, samples, steps }) => {
    const share = samples / counts.total_samples;
    return element("tr", "", wrapped(className, name), cell("n", count(samples)),
      cell("n", `${(100 * share).toFixed(1)}%`, meter(share)), cell("n", count(steps)));
  };
  const rest = counts.unattributed ? [row("quiet", { name: "unattributed", samples: counts.unattributed })] : [];
  fill($("contributions"), [...counts.names.map((entry) => row("name", entry)), ...rest]);
}

function drawEvents({ events }) {
  showEither("log-book", "no-events", events.length > 0);
  fill($("events"), events.map(({ age, failure, text, seen_by: seenBy }) =>
    element("tr", "", cell("n quiet", `${ago(age)} ago`), cell(failure ? "text problem" : "text", text),
      wrapped("quiet", `seen by ${seenBy[0]}${seenBy.length > 1 ? " and others" : ""}`, seenBy.join(", ")))));
}

function draw() {
  const { overview } = view;
  if (overview || view.trouble) drawFreshness();
  if (!overview) return;
  const run = overview.runs.find(({ id }) => id === view.run) ?? overview.runs[0];
  if (run && view.run === null) chooseRun(run.id); // so that the page stays with it when it ends
  drawHeader(overview, run);
  drawLife(run);
  drawTiles(overview, run);
  drawFindings(overview, run);
  drawLoss(run);
  drawRounds(overview, run);
  drawNumbers(run);
  drawPeers(overview);
  drawContributions(run);
  drawEvents(overview);
}

async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(15000) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response;
}

async function refresh() {
  if (view.askedAt !== null) return;
  view.askedAt = Date.now();
  try {
    const overview = await (await get(`status.json?${new URLSearchParams({ run: view.run ?? "" })}`)).json();
    if (nobodyTrains(overview)) setText($("join").querySelector("pre"), await (await get("join.txt")).text());
    // A node that has restarted without its history knows less than this page, until its peers are back.
    if (overview.catching_up && !overview.runs.length && view.overview?.runs.length) {
      view.trouble = "the node has restarted, and waits for its peers";
    } else {
      Object.assign(view, { overview, heardAt: Date.now(), trouble: "" });
    }
  } catch {
    view.trouble = "the node does not answer";
  }
  view.askedAt = null;
  draw();
}

// A hidden tab asks nothing, so the node asks its peers nothing.
function poll() {
  if (view.overview && isStale()) draw(); // a request to a frozen node neither fails nor returns
  if (!document.hidden) refresh();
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
  chooseRun($("runs").value);
  draw();
  refresh();
});
$("log").addEventListener("change", draw);
document.addEventListener("visibilitychange", poll);
setInterval(poll, POLL_MS);
poll();
