// Names from the model reach the page only as text nodes.
const { axes, tensors, steps } = JSON.parse(document.getElementById("answers").textContent);
const [filter, only, found, dialog, heading, body, theme] = [
  "filter", "only", "found", "why", "why-name", "why-body", "theme",
].map((id) => document.getElementById(id));
const MAX_OPENED = 300; // more matches stay folded, so that typing stays quick
const END_STEPS = 6; // shown at each end of a long chain

const rows = new Map(
  [...document.querySelectorAll(".row")].map((row) => [+row.querySelector("button").dataset.why, row]),
);
const layers = [...document.querySelectorAll(".layer")];
let openBefore = null;

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

const plain = (text) => text.normalize("NFC").toLowerCase();

function applyFilter() {
  const words = plain(filter.value).split(/\s+/).filter(Boolean);
  const active = words.length > 0 || only.selectedIndex > 0;
  openBefore ??= new Set(layers.filter((layer) => layer.open));
  const shown = new Set();
  const opened = new Set();
  let count = 0;
  for (const [number, row] of rows) {
    const [name, about] = tensors[number];
    const text = plain(`${name} ${about} ${row.textContent}`);
    row.hidden = !(words.every((word) => text.includes(word)) && row.matches(only.value));
    if (row.hidden) continue;
    count += 1;
    for (let layer = row.parentElement; layer.matches(".layer"); layer = layer.parentElement) {
      shown.add(layer);
      if (count <= MAX_OPENED) opened.add(layer);
    }
  }
  for (const layer of layers) {
    layer.hidden = !shown.has(layer);
    const tooMany = count > MAX_OPENED && layer.matches(".repeats");
    layer.open = active ? opened.has(layer) && !tooMany : openBefore.has(layer);
  }
  found.value = active ? `${count} of ${rows.size} tensors` : "";
  if (!active) openBefore = null;
}

function specOf(number) {
  return rows.get(number)?.querySelector(".spec").cloneNode(true) ?? "";
}

function stepItem([number, state, text]) {
  const link = make("button", "", tensors[number]?.[0] ?? "");
  link.dataset.why = number;
  const place = number < 0 ? [] : [link, " ", specOf(number)];
  const note = state === "wished" ? make("span", "dim", " (the split only passed through here)") : "";
  return make("li", state, make("p", "", ...place, note), make("p", "", text));
}

function chain(first) {
  const items = [];
  for (let at = first; at !== null; at = steps[at][3]) items.push(stepItem(steps[at]));
  if (items.length > 2 * END_STEPS + 1) {
    const middle = items.slice(END_STEPS, -END_STEPS);
    const summary = make("summary", "", `${middle.length} more steps`);
    const folded = make("li", "wished", make("details", "", summary, make("ol", "", ...middle)));
    items.splice(END_STEPS, middle.length, folded);
  }
  return make("ol", "chain", ...items);
}

function showWhy(number) {
  const [name, about, firsts, moves] = tensors[number];
  heading.textContent = name;
  body.replaceChildren(make("p", "", specOf(number)), make("p", "dim", about));
  axes.forEach(([axis, colour], at) => {
    const state = steps[firsts[at]][1];
    body.append(make("h3", "", `Why ${state} along `, make("span", `axis c${colour}`, axis)), chain(firsts[at]));
  });
  if (moves.length) {
    body.append(make("h3", "", "Communicated"), make("ul", "", ...moves.map((move) => make("li", "", move))));
  }
  if (!dialog.open) dialog.showModal();
  heading.focus();
}

filter.addEventListener("input", applyFilter);
only.addEventListener("change", applyFilter);
theme.addEventListener("click", () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
});
document.addEventListener("click", ({ target, clientX }) => {
  if (target.dataset.why) showWhy(+target.dataset.why);
  else if (target === dialog && clientX < dialog.offsetLeft) dialog.close();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== filter && !dialog.open) {
    event.preventDefault();
    filter.focus();
  }
});
