// Choosing and drawing curves. Users' names reach the page only as text nodes and option values.

const COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C8C8C"];
const DASHES = [[], [8, 4], [2, 3], [10, 3, 2, 3]];
const FIRST_SHOWN = 4;
const WHOLE = ""; // The key of the average over targets, and of the federation as a whole.
const EACH = "/"; // The choice of a line for each client.

const byId = (id) => document.getElementById(id);
const sets = JSON.parse(byId("curve-data").textContent);
const [setChoice, targetChoice, clientChoice, measureChoice] = ["set", "target", "client", "measure"].map((name) =>
  byId(`curve-${name}`));
const distinct = (values) => [...new Set(values)];
// Object.entries sees only a name that is really there, even if it is "constructor".
const entries = (values) => new Map(Object.entries(values ?? {}));
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
let chart;

// Give a menu these [value, text] options, and keep its choice if that is among them.
function offer(menu, options) {
  const chosen = menu.value;
  menu.replaceChildren(...options.map(([value, text]) => new Option(text, value, false, value === chosen)));
  menu.disabled = options.length < 2;
}

function offerRecipes() {
  byId("curve-recipes").replaceChildren(...sets[setChoice.value].recipes.map((recipe, place) => {
    const label = document.createElement("label");
    const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: place < FIRST_SHOWN });
    label.append(box, ` ${recipe.title}`);
    return label;
  }));
}

// Bring the menus in line with each other, and return the lines that they choose. The menus offer what any
// recipe has, so that ticking one changes no choice. A recipe's look, and a client's, follow from its place.
function chosenLines(set) {
  const average = set.recipes.some((recipe) => WHOLE in recipe.curves) ? [[WHOLE, "Average of all"]] : [];
  offer(targetChoice, [...average, ...set.targets.map((name) => [name, name])]);
  const boxes = byId("curve-recipes").querySelectorAll("input");
  const recipes = set.recipes.map((recipe, place) => ({
    title: recipe.title, place, clients: entries(entries(recipe.curves).get(targetChoice.value)),
  }));

  const clients = distinct(recipes.flatMap((recipe) => [...recipe.clients.keys()])).filter(Boolean);
  const each = clients.length ? [[EACH, "Each client"]] : [];
  const whole = clients.length || !average.length ? "None: the whole federation" : "None: choose a target first";
  offer(clientChoice, [[WHOLE, whole], ...each, ...clients.map((name) => [name, name])]);
  const byClient = clientChoice.value === EACH;
  const lines = recipes.flatMap((recipe) => (byClient ? clients : [clientChoice.value]).map((client, number) => ({
    recipe: recipe.title,
    label: byClient ? `${recipe.title}: ${client}` : recipe.title,
    ticked: boxes[recipe.place].checked,
    colour: COLOURS[(byClient ? number : recipe.place) % COLOURS.length],
    dash: DASHES[(byClient ? recipe.place : Math.floor(recipe.place / COLOURS.length)) % DASHES.length],
    measures: entries(recipe.clients.get(client)),
  })));

  offer(measureChoice, distinct(lines.flatMap((line) => [...line.measures.keys()])).map((name) => [name, name]));
  return lines.filter((line) => line.ticked)
    .map((line) => ({ ...line, values: line.measures.get(measureChoice.value) ?? [] }))
    .map((line) => ({ ...line, points: line.values.filter((value) => value !== null).length }));
}

function noteOn(set, rounds, chosen) {
  const recipesWith = (test) => distinct(chosen.filter(test).map((line) => line.recipe));
  const drawn = recipesWith((line) => line.points);
  const absent = recipesWith((line) => !drawn.includes(line.recipe));
  const lone = recipesWith((line) => line.points === 1 && rounds.length > 1);
  return [
    chosen.length ? "" : "Tick a recipe to draw it.",
    absent.length ? `No curve for ${absent.join(", ")}: not all of its runs have finished and measured this.` : "",
    lone.length ? `One point for ${lone.join(", ")}: not all of its runs measured this in other rounds.` : "",
    "Means over the seeds that have finished. Point at the plot for values, and drag to zoom.",
    "By keyboard, ← and → move through the rounds, + and − zoom, and 0 shows all.",
    "Target accuracy by round is offered only for runs that tracked it, and weights and gaps once a client is chosen.",
    rounds.length <= rounds.at(-1) ? `To keep this page small, it has ${rounds.length} of the rounds. history.csv has all.` : "",
    set.clientsCut ? `At most ${byId("explorer").dataset.mostClients} clients of a recipe are offered.` : "",
  ].filter(Boolean).join(" ");
}

function draw() {
  const set = sets[setChoice.value];
  const chosen = chosenLines(set);
  const lines = chosen.filter((line) => line.points);
  const rounds = clientChoice.value ? set.clientRounds : set.rounds;
  const axis = { stroke: themed("--text"), grid: { stroke: themed("--line"), width: 1 }, ticks: { stroke: themed("--line") } };
  byId("curve-note").textContent = noteOn(set, rounds, chosen);
  chart?.destroy();
  chart = lines.length ? new uPlot({
    width: byId("chart").clientWidth,
    height: 340,
    scales: { x: { time: false } },
    legend: { markers: { dash: (_, place) => (lines[place - 1]?.dash.length ? "dashed" : "solid") } },
    axes: [
      { ...axis, label: "Round", incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 5e3, 1e4, 5e4] },
      { ...axis, label: measureChoice.value },
    ],
    series: [{ label: "Round" }, ...lines.map((line) => ({
      label: line.label,
      stroke: line.colour,
      dash: line.dash,
      width: 2,
      spanGaps: true,
      points: line.points === 1 ? { show: true, size: 9, fill: line.colour } : { fill: themed("--paper") },
      value: (_, value) => value ?? "–",
    }))],
  }, [rounds, ...lines.map((line) => line.values)], byId("chart")) : null;
  chart?.root.querySelector(".u-legend").setAttribute("aria-live", "polite");
}

function steer(event) {
  const step = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
  const zoom = { "+": 0.5, "=": 0.5, "-": 2, 0: Infinity }[event.key];
  if (!chart || !(step || zoom) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  const [rounds] = chart.data;
  const within = (value, low, high) => Math.min(Math.max(value, low), high);
  const round = rounds[within((chart.cursor.idx ?? (step > 0 ? -1 : 0)) + (step ?? 0), 0, rounds.length - 1)];
  const { min, max } = chart.scales.x;
  const span = within((max - min) * (zoom ?? 1), 1, Math.max(1, rounds.at(-1)));
  const start = within(zoom ? round - span / 2 : within(min, round - span, round), 0, Math.max(0, rounds.at(-1) - span));
  chart.batch(() => chart.setScale("x", { min: start, max: start + span }));
  chart.setCursor({ left: chart.valToPos(round, "x"), top: 10 });
  byId("chart").setAttribute("aria-label", `The curves, from round ${Math.ceil(start)} to ${Math.floor(start + span)}`);
}

byId("explorer").hidden = false;
offer(setChoice, sets.map((set, place) => [String(place), set.name]));
setChoice.addEventListener("change", offerRecipes);
byId("explorer").addEventListener("change", draw);
byId("chart").addEventListener("keydown", steer);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
addEventListener("resize", () => chart?.setSize({ width: byId("chart").clientWidth, height: chart.height }));
offerRecipes();
draw();
