// Draws a view. Every text goes in as a text node, since hosts and metrics are named by others.

const POLL_MS = 2000;
const TIMEOUT_MS = 5000;
const PLOT_OPTIONS = { responsive: true, displaylogo: false, modeBarButtons: [["autoScale2d"]] };
// On a touch screen, a drag must scroll the page.
const isTouchScreen = matchMedia("(any-pointer: coarse)").matches;
const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, each) => total + each, 0);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const row = (tag, texts) => element("tr", {}, ...texts.map((text) => element(tag, {}, text)));

function showState([kind, title, details]) {
  Object.assign(byId("state"), { className: kind, textContent: title });
  byId("details").textContent = details;
  document.querySelector("main").classList.toggle("stale", kind === "unanswered");
  document.title = `${title} · hetero`;
}

function show(view) {
  showState(view.state);
  byId("about").textContent = view.about;
  byId("tiles").replaceChildren(
    ...view.tiles.map(([title, value, footnote]) =>
      element("div", {}, element("dt", {}, title), element("dd", {}, value), element("small", {}, footnote)),
    ),
  );
  showRanks(view.ranks);
  byId("events").replaceChildren(...view.events.map((texts) => row("td", texts)));
  draw(byId("figures"), view.figures, view.run);
  draw(byId("logged"), view.logged, view.run);
}

function showRanks(table) {
  byId("ranks").hidden = !table;
  if (!table) return;
  const bars = table.rows.flatMap(({ bar }) => bar ?? []);
  const longest = Math.max(0, ...bars.map((bar) => sum(Object.values(bar))));
  const heading = row("th", table.columns);
  const legend = Object.keys(bars[0] ?? {}).flatMap((part) => [element("span", { className: `swatch ${part}` }), part]);
  heading.append(element("th", {}, `a step of ${longest.toFixed(1)} ms:`, ...legend));
  document.querySelector("#ranks thead").replaceChildren(heading);
  document.querySelector("#ranks tbody").replaceChildren(
    ...table.rows.map(({ colour, cells, bar, note }) => {
      const made = row("td", cells);
      made.cells[0].prepend(element("span", { className: "swatch", style: `background: ${colour}` }));
      made.cells[1].title = cells[1];
      made.append(element("td", { colSpan: heading.cells.length - cells.length }, note ?? stepBar(bar, longest)));
      return made;
    }),
  );
}

function stepBar(parts, longest) {
  const pieces = Object.entries(parts).map(([part, ms]) =>
    element("span", { className: part, title: `${part}: ${ms.toFixed(1)} ms`, style: `width: ${(100 * ms) / longest}%` }),
  );
  return element("div", { className: "bar" }, ...pieces);
}

function draw(cards, figures, run) {
  while (cards.children.length > figures.length) {
    Plotly.purge(cards.lastChild.lastChild);
    cards.lastChild.remove();
  }
  while (cards.children.length < figures.length) {
    cards.append(element("section", {}, element("h2"), element("div")));
  }
  figures.forEach(({ title, data, layout }, index) => {
    const [heading, plot] = cards.children[index].children;
    heading.textContent = title;
    // The user's zoom is kept for as long as `uirevision` is the same.
    const behaviour = { uirevision: run + title, dragmode: isTouchScreen ? false : "zoom" };
    Plotly.react(plot, data, { ...layout, ...behaviour }, { ...PLOT_OPTIONS, displayModeBar: !isTouchScreen && "hover" });
  });
}

function showRuns(runs, chosen) {
  const options = [["", "The latest"], ...runs].map(([path, text]) => new Option(text, path));
  const texts = (list) => [...list].map((each) => each.value + each.text).join();
  // Replacing the options would close an open list.
  if (texts(options) !== texts(byId("runs").options)) byId("runs").replaceChildren(...options);
  byId("runs").value = chosen;
  byId("picker").hidden = runs.length < 2 && !chosen;
}

// The chosen run is in the address, so that it survives a reload and can be bookmarked.
const chosenRun = () => new URLSearchParams(location.hash.slice(1)).get("run") ?? "";
let shown = null;

async function refresh() {
  const run = chosenRun();
  let text;
  try {
    const response = await fetch(`view.json?${new URLSearchParams({ run })}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!response.ok) throw new Error(response.statusText);
    text = await response.text();
  } catch {
    shown = null;
    return showState(["unanswered", "The dashboard's server is not answering", "The run may have changed since."]);
  }
  if (text === shown || run !== chosenRun()) return;
  const view = JSON.parse((shown = text));
  showRuns(view.runs, run);
  show(view);
}

async function follow() {
  await refresh().finally(() => setTimeout(follow, POLL_MS));
}

if (fixedView) {
  show(fixedView);
} else {
  byId("runs").onchange = ({ target }) => (location.hash = new URLSearchParams({ run: target.value }));
  onhashchange = refresh;
  follow();
}
