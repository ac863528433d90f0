// Builds elements and formats figures. Peers' words only ever become text nodes and attributes.
"use strict";

const $ = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const pill = (text, tone) => element("span", `pill ${tone ?? "quiet"}`, text);
const cell = (className, ...children) => element("td", className, ...children);
// Names often differ only at their ends, so they wrap and are never cut.
const wrapped = (className, text, title = "") => Object.assign(cell(`wrap ${className}`, text), { title });
const count = (value) => value?.toLocaleString("en") ?? "–";
const plural = (many, noun) => `${many} ${noun}${many === 1 ? "" : "s"}`;
const NOT_FINITE = { nan: "NaN", inf: "∞", "-inf": "−∞" };

function number(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e7 || (size > 0 && size < 1e-3)) return Number(value.toPrecision(digits - 1)).toExponential();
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

function clockTime(secondsAgo) {
  const options = { dateStyle: secondsAgo < 43200 ? undefined : "medium", timeStyle: "short" };
  return new Date(Date.now() - 1000 * Math.min(secondsAgo, 1e9)).toLocaleString([], options);
}

function setText(target, text, className = target.className) {
  if (target.textContent !== text) target.textContent = text;
  target.className = className;
}

function meter(share) {
  const filled = element("i");
  filled.style.width = `${100 * share}%`;
  return element("span", "meter", filled);
}
