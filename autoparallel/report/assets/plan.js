// Decodes the plan's tables into linked rows, and defines the formatting and DOM functions that escape all text.
"use strict";

const byId = (id) => document.getElementById(id);
const sum = (items, getValue) => items.reduce((total, item) => total + getValue(item), 0);
const maxBy = (items, getValue) => items.reduce((best, item) => (getValue(item) > getValue(best) ? item : best), items[0]);

const plan = JSON.parse(byId("plan").textContent);
for (const table of ["memory", "blocks", "forms", "tensors", "ops", "collectives", "replicated"]) {
  const columns = Object.entries(plan[table]);
  plan[table] = columns[0][1].map((_, row) => Object.fromEntries(columns.map(([key, cells]) => [key, cells[row]])));
}
for (const op of plan.ops) Object.assign(op, { results: [], collectives: [], replication: null });
for (const op of plan.ops) if (op.role === "tie") op.type += " value";
for (const tensor of plan.tensors) {
  Object.assign(tensor, { op: plan.ops[tensor.op], form: plan.forms[tensor.form], consumers: [] });
  tensor.op.results.push(tensor);
}
for (const op of plan.ops) {
  op.reads = op.reads.map(([tensor, form]) => ({ tensor: plan.tensors[tensor], form: plan.forms[form] }));
  for (const { tensor } of op.reads) tensor.consumers.push(op);
}
for (const collective of plan.collectives) {
  (collective.op = plan.ops[collective.op]).collectives.push(collective);
  collective.block ??= collective.op.block;
}
const calls = Map.groupBy(plan.collectives, (collective) => collective.call);
for (const entry of plan.replicated) plan.ops[entry.op].replication = entry;

const axisSizes = new Map(plan.mesh);
const stageCount = axisSizes.get("pp") ?? 1;
const sends = plan.collectives.filter((collective) => collective.target !== null);
const hasPhases = plan.ops.some((op) => op.phase);
const PHASE_COLORS = { forward: "--compute", backward: "--c2", update: "--c1" };

// A subject is what can be selected: an op, a collective, or a block (a branch or a body).
const getSubjectKind = (subject) => (subject.op ? "collective" : subject.reads ? "op" : "block");
const getSubjectType = ({ kind, type, owner_type }) => kind ?? type ?? owner_type;
const getSubjectName = ({ subject, name, owner_name }) => subject ?? (owner_name === undefined ? name : `${owner_name}/${name}`);
const getPassCount = ({ phase }) => (phase === "forward" || phase === "backward" ? plan.micro_batches : 1);

/** Strings in `children` become text nodes, with control characters escaped. Falsy children are omitted. */
function createElement(tag, classes, ...children) {
  const node = document.createElement(tag);
  if (classes) node.className = classes;
  node.append(...children.filter(Boolean).map((child) => (typeof child === "string" ? escapeText(child) : child)));
  return node;
}

function escapeText(text) {
  return text.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (char) => `\\u${char.codePointAt(0).toString(16).padStart(4, "0")}`);
}

function setStyle(node, style) {
  for (const [property, value] of Object.entries(style)) node.style.setProperty(property, value);
  return node;
}

// Rounds ties as Python does, so that the page and the terminal show the same figure.
const ONE_DECIMAL = new Intl.NumberFormat("en", {
  minimumFractionDigits: 1,
  maximumFractionDigits: 1,
  roundingMode: "halfEven",
  useGrouping: false,
});

function formatBytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
  return `${power ? ONE_DECIMAL.format(count / 1024 ** power) : Math.round(count)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function formatTime(nanoseconds) {
  const [size, unit] = nanoseconds >= 1e9 ? [1e9, "s"] : nanoseconds >= 1e6 ? [1e6, "ms"] : [1e3, "µs"];
  return `${Number((nanoseconds / size).toPrecision(3))} ${unit}`;
}

const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const getSplitAxes = (form) => form.factors.flat().flatMap(([, axes]) => axes);

function describeBlock(index) {
  const { name, owner_type, owner_name } = plan.blocks[index];
  return index > 0 && `in the ${name} of ${owner_type} '${owner_name}'`;
}

function formatStages(stages) {
  const [first, last] = [Math.min(...stages), Math.max(...stages)];
  if (first === last) return `stage ${first}`;
  return `stages ${last - first < stages.length ? `${first}–${last}` : stages.join(", ")}`;
}

/** A fused call carries several tensors, and the graph has a row for each. */
function formatCallCount(collectives, noun) {
  const callCount = new Set(collectives.map(({ call }) => call)).size;
  if (callCount === collectives.length) return formatCount(callCount, noun);
  return `${formatCount(callCount, "call")} for ${formatCount(collectives.length, "tensor")}`;
}

function createPhaseLabel(phase) {
  return phase && setStyle(createElement("span", "phase", phase), { "--phase": `var(${PHASE_COLORS[phase]})` });
}

const formatTraffic = ({ bytes, runs }) => formatBytes(bytes) + (runs === 1 ? "" : `, ${runs} times a step`);

/** Names share prefixes, so a name that overflows its line is truncated at the start. */
function createNameCell(name) {
  const text = Object.assign(createElement("bdi", "", name), { dir: "ltr" });
  return Object.assign(createElement("span", "name", text), { title: escapeText(name) });
}

function describeLayout(form) {
  const splits = form.factors.flatMap((factors, dim) =>
    factors.flatMap(([size, axes]) => {
      const part = factors.length > 1 ? `the ${size} of its ${factors.map(([size]) => size).join("×")} ` : "";
      return axes.length ? [`Dim ${dim} ${part ? `has ${part}` : "is "}split over ${axes.join(", then ")}.`] : [];
    }),
  );
  if (form.partial.length) splits.push(`It is yet to be combined over ${form.partial.join(" and ")}.`);
  return splits.join(" ") || "No dim is split.";
}

function createLayoutChip(form) {
  const kind = form.partial.length ? "partial" : getSplitAxes(form).length ? "split" : "";
  const chip = createElement("span", `chip ${kind}`, form.layout || "whole");
  return Object.assign(chip, { title: escapeText(describeLayout(form)) });
}
