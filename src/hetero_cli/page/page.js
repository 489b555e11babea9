// Draws a view. Every text goes in as a text node, since hosts and metrics are named by others.

const POLL_MS = 2000;
const byId = (id) => document.getElementById(id);

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function show(view) {
  byId("state").textContent = view.state;
  byId("about").textContent = view.about;
  byId("tiles").replaceChildren(
    ...view.tiles.map(([name, value]) => element("div", element("dt", name), element("dd", value))),
  );
  byId("events").replaceChildren(...view.events.map((row) => element("tr", ...row.map((cell) => element("td", cell)))));
  draw(byId("figures"), view.figures);
  draw(byId("logged"), view.logged);
}

function draw(cards, figures) {
  while (cards.children.length > figures.length) {
    Plotly.purge(cards.lastChild.lastChild);
    cards.lastChild.remove();
  }
  while (cards.children.length < figures.length) {
    cards.append(element("section", element("h2"), element("div")));
  }
  figures.forEach(({ title, data, layout }, index) => {
    const [heading, plot] = cards.children[index].children;
    heading.textContent = title;
    Plotly.react(plot, data, layout, { responsive: true, displayModeBar: false });
  });
}

async function follow(shown) {
  try {
    const response = await fetch("view.json");
    if (!response.ok) throw new Error(response.statusText);
    const text = await response.text();
    if (text !== shown) show(JSON.parse(text));
    shown = text;
  } catch {
    byId("state").textContent = "The dashboard's server does not answer";
    shown = null;
  }
  setTimeout(follow, POLL_MS, shown);
}

if (fixedView) show(fixedView);
else follow(null);
