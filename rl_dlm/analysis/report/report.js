"use strict";
// Everything from a run is set through textContent, so that it can never become markup.
const PAGE = 50;
const SHORT_CELL = 60; // characters
const byId = (id) => document.getElementById(id);
const { prompts, samples } = JSON.parse(byId("data").textContent);
const filters = byId("filters").elements;
const number = (value) => (typeof value === "number" ? String(Number(value.toPrecision(4))) : "none");

const SHOW = {
  all: () => true,
  correct: (sample) => sample.correct === true,
  wrong: (sample) => sample.correct === false,
  truncated: (sample) => sample.truncated,
  ungraded: (sample) => sample.reward === null,
};
// The least comes first, and what lacks the figure comes last.
const ORDER = {
  newest: (sample) => -sample.step,
  oldest: (sample) => sample.step,
  highest: (sample) => -(sample.reward ?? -Number.MAX_VALUE),
  lowest: (sample) => sample.reward ?? Number.MAX_VALUE,
  advantage: (sample) => -(sample.advantage ?? -Number.MAX_VALUE),
  longest: (sample) => -sample.text.length,
};

function add(parent, tag, text = "", className = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  if (className) child.className = className;
  return child;
}

function addFacts(article, sample) {
  const facts = add(article, "div", "", "facts");
  add(facts, "span", `step ${sample.step}, ${sample.split}`);
  if (sample.task) add(facts, "span", `task ${sample.task}`);
  add(facts, "b", `reward ${number(sample.reward)}`);
  const parts = Object.entries(sample.rewards ?? {});
  if (parts.length > 1) parts.forEach(([name, value]) => add(facts, "span", `${name} ${number(value)}`));
  if (sample.advantage !== null) add(facts, "span", `advantage ${number(sample.advantage)}`);
  const verdict = sample.correct ? "correct" : "wrong";
  if (sample.correct !== null) add(facts, "span", verdict, verdict);
  if (sample.truncated) add(facts, "span", "cut off");
  if (sample.note) add(facts, "span", sample.note);
  return facts;
}

// Shades each of the model's tokens by the step that revealed it. Returns each with its step, counted across turns.
function addMessages(article, sample) {
  const tokens = [];
  let earlierSteps = 0;
  for (const { role, tokens: texts, steps } of sample.messages) {
    if (role) add(article, "div", role, "role");
    const kind = role && role !== "assistant" ? "result" : "completion";
    const body = add(article, "pre", steps ? "" : texts.join(""), kind);
    const last = (steps ?? []).reduce((a, b) => Math.max(a, b), -1);
    steps?.forEach((step, index) => {
      const span = add(body, "span", texts[index]);
      span.title = `denoising step ${step + 1}`;
      span.style.setProperty("--late", `${(100 * step) / (last || 1)}%`);
      tokens.push([span, earlierSteps + step]);
    });
    earlierSteps += last + 1;
  }
  return tokens;
}

function addReplay(facts, tokens) {
  const steps = tokens.reduce((most, [, step]) => Math.max(most, step + 1), 0);
  const slider = Object.assign(add(facts, "input"), { type: "range", min: 0, max: steps, value: steps });
  slider.title = slider.ariaLabel = "Replay the denoising";
  slider.oninput = () => tokens.forEach(([span, step]) => span.classList.toggle("masked", step >= slider.value));
}

function addSample(sample) {
  const article = add(byId("list"), "article");
  const facts = addFacts(article, sample);
  add(article, "pre", prompts[sample.prompt], "prompt");
  const tokens = addMessages(article, sample);
  if (tokens.length) addReplay(facts, tokens);
  const short = add(article, "div", "", "facts");
  for (const [name, cell] of sample.cells) {
    if (cell.length <= SHORT_CELL) {
      add(short, "span", `${name}: ${cell}`);
    } else {
      const folded = add(article, "details");
      add(folded, "summary", name);
      add(folded, "pre", cell);
    }
  }
}

let found = [];
let first = 0;

function showPage(start) {
  first = start;
  byId("list").replaceChildren();
  found.slice(first, first + PAGE).forEach(addSample);
  const end = Math.min(first + PAGE, found.length);
  const [from, to, total] = [first + 1, end, found.length].map((count) => count.toLocaleString("en"));
  byId("count").textContent = found.length ? `${from} to ${to} of ${total}` : "No sample matches.";
  byId("previous").disabled = first === 0;
  byId("next").disabled = end === found.length;
}

function applyFilters() {
  const words = filters.search.value.toLowerCase();
  const inPrompt = prompts.map((prompt) => prompt.toLowerCase().includes(words));
  const [from, to] = [Number(filters.from.value), Number(filters.to.value || Infinity)];
  const key = ORDER[filters.order.value];
  found = samples
    .filter((sample) => sample.step >= from && sample.step <= to && ["", sample.split].includes(filters.split.value))
    .filter((sample) => ["", sample.task].includes(filters.task.value))
    .filter(SHOW[filters.show.value])
    .filter((sample) => inPrompt[sample.prompt] || sample.text.toLowerCase().includes(words))
    .sort((a, b) => key(a) - key(b));
  showPage(0);
}

function turnPage(by) {
  showPage(first + by);
  byId("samples").scrollIntoView();
}

samples.forEach((sample) => (sample.text = sample.messages.map(({ tokens }) => tokens.join("")).join("\n")));
for (const name of ["split", "task"]) {
  const values = new Set(samples.map((sample) => sample[name]).filter(Boolean));
  values.forEach((value) => (add(filters[name], "option", value).value = value));
}
if (!samples.some((sample) => sample.messages.some(({ steps }) => steps))) byId("legend").textContent = "This run logged no denoising steps.";
byId("filters").oninput = applyFilters;
byId("filters").onsubmit = (event) => event.preventDefault();
byId("previous").onclick = () => turnPage(-PAGE);
byId("next").onclick = () => turnPage(PAGE);
applyFilters();
