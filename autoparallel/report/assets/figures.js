// The header figures and the memory chart.

const MEMORY_PARTS = [
  ["weights", plan.lacks_phases ? "weights, gradients, optimiser state" : "weights", "--c1"],
  ["gradients", "gradients", "--c4"],
  ["optimizer_state", "optimiser state", "--c3"],
  ["activations", "activations", "--c0"],
  ["ports", "inputs, outputs", "--c2"],
  ["program", "program, constants", "--edge"],
  ["loading", "loading", "--c7"],
];
const getPeak = (rank) => sum(MEMORY_PARTS, ([key]) => rank[key]);

function createLegendEntry(label, color, ...children) {
  return createElement("span", "", setStyle(createElement("i"), { background: `var(${color})` }), label, ...children);
}

function showHeader() {
  document.title = byId("title").textContent = escapeText(plan.title);
  byId("planned").textContent = escapeText(`Planned for ${plan.planned_for.join("; ")}`);
  const training = Object.entries(plan.training ?? {}).filter(([, lines]) => lines.length);
  if (hasPhases && plan.micro_batches > 1) training.push(["Sizes", [`for one of ${plan.micro_batches} micro-batches`]]);
  for (const [label, lines] of training) {
    byId("training").append(createElement("div", "", createElement("dt", "", label), createElement("dd", "", lines.join("; "))));
  }
  byId("notes").append(...plan.notes.map((note) => createElement("li", "", note)));
  const bytes = formatBytes(sum(plan.collectives, (collective) => collective.bytes * getPassCount(collective)));
  const traffic = calls.size ? `${formatCallCount(plan.collectives, "call")} (${bytes})` : "none";
  const figures = {
    Mesh: plan.mesh.map(([axis, size]) => `${axis}=${size}`).join(", "),
    "Predicted step": formatTime(plan.step_nanoseconds),
    "Peak on a rank": formatBytes(getPeak(maxBy(plan.memory, getPeak))),
    [stageCount > 1 ? "Collectives of all stages" : "Collectives"]: traffic,
  };
  for (const [label, text] of Object.entries(figures)) {
    byId("figures").append(createElement("div", "", createElement("dt", "", label), createElement("dd", "", text)));
  }
}

/** In a mesh of more than 8 ranks, adjacent ranks with equal memory usage share one bar. */
function showMemory() {
  const bars = [];
  for (const [rank, usage] of plan.memory.entries()) {
    if (plan.memory.length > 8 && JSON.stringify(bars.at(-1)?.usage) === JSON.stringify(usage)) bars.at(-1).last = rank;
    else bars.push({ usage, first: rank, last: rank });
  }
  const largestBar = maxBy(bars, ({ usage }) => getPeak(usage));
  const maxPeak = getPeak(largestBar.usage) || 1;
  for (const bar of bars) {
    const { usage, first, last } = bar;
    const parts = MEMORY_PARTS.map(([key, label, color]) => {
      const part = setStyle(createElement("span"), { width: `${(100 * usage[key]) / maxPeak}%`, background: `var(${color})` });
      return Object.assign(part, { title: `${label}: ${formatBytes(usage[key])}` });
    });
    bar.label = first < last ? `ranks ${first}–${last}` : `rank ${first}`;
    bar.button = createElement(
      "button",
      "",
      createElement("span", "muted", bar.label),
      createElement("span", "stack", ...parts),
      createElement("span", "", formatBytes(getPeak(usage)), usage.limit > 0 && ` of ${formatBytes(usage.limit)}`),
    );
    byId("memory").append(Object.assign(bar.button, { onclick: () => selectBar(bar) }));
  }

  function selectBar(selected) {
    for (const bar of bars) bar.button.ariaPressed = bar === selected;
    const parts = MEMORY_PARTS.filter(([key]) => plan.memory.some((rank) => rank[key]));
    const entries = parts.map(([key, label, color]) =>
      createLegendEntry(`${label} `, color, createElement("b", "", formatBytes(selected.usage[key]))),
    );
    byId("memory-parts").replaceChildren(createElement("b", "", `${selected.label}:`), ...entries);
  }
  selectBar(largestBar);
}
