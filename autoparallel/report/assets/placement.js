// Draws the mesh, with the shard of one tensor on each rank.

const MAX_RANKS = 64;
const MAX_STRIPS = 24;

function getCoordinates(rank) {
  const coordinates = new Map();
  for (const [axis, size] of [...plan.mesh].reverse()) {
    coordinates.set(axis, rank % size);
    rank = Math.floor(rank / size);
  }
  return coordinates;
}

/** Returns a rank's range of a factor. It is split as numpy.array_split does, over each axis in turn. */
function getSpan([size, axes], coordinates) {
  let [start, length] = [0, size];
  for (const axis of axes) {
    const [shardCount, index] = [axisSizes.get(axis), coordinates.get(axis)];
    const [minLength, remainder] = [Math.floor(length / shardCount), length % shardCount];
    start += minLength * index + Math.min(index, remainder);
    length = minLength + (index < remainder ? 1 : 0);
  }
  return { size, start, length };
}

/** Returns the contiguous ranges of a dim on a rank, as CSS percentages. At most MAX_STRIPS per factor are drawn. */
function getStrips(spans) {
  let [starts, unit, width] = [[0], 1, 1];
  const last = spans.findLastIndex(({ size, length }) => length < size);
  for (const [index, { size, start, length }] of spans.slice(0, last + 1).entries()) {
    const scale = index < last ? Math.min(size, MAX_STRIPS) / size : 1;
    unit /= size * scale;
    const count = index < last ? Math.ceil(length * scale) : 1;
    starts = starts.flatMap((outer) => Array.from({ length: count }, (_, step) => outer + (start * scale + step) * unit));
    starts = starts.slice(0, 4 * MAX_STRIPS);
    width = unit * length;
  }
  return starts.map((start) => [`${100 * start}%`, `${100 * width}%`]);
}

/** Returns the dims to draw vertically and horizontally. Split dims are preferred, and then the last dims. */
function getDrawnDims(form) {
  const isSplit = (dim) => Number(form.factors[dim].some(([, axes]) => axes.length));
  const dims = [...form.factors.keys()].sort((a, b) => isSplit(a) - isSplit(b) || a - b).slice(-2);
  return [undefined, undefined, ...dims.sort((a, b) => a - b)].slice(-2);
}

function formatRanges(dims) {
  const formatRange = ({ size, start, length }) => (length < size ? `${start}:${start + length}` : ":");
  const formatDim = (spans) => (spans.length > 1 ? `(${spans.map(formatRange).join(", ")})` : formatRange(spans[0]));
  return `[${dims.map(formatDim).join(", ")}]`;
}

/** Returns the axes along which only the first rank reads `tensor`, since it is added to a partial sum exactly once. */
function getAddedOnceAxes(tensor, form) {
  return form.partial.filter((axis) => !tensor.form.partial.includes(axis));
}

/** Returns the axes along which only the first rank has `tensor`, a weight or derived constant that no other rank uses. */
function getFirstRankAxes(tensor) {
  if (!tensor.op.fixed || tensor.op.stored_by_all || !tensor.consumers.length) return [];
  if (!tensor.firstRankAxes) {
    const isUnused = (axis, op) => op.role === "op" && !op.collectives.length && op.results.length > 0 &&
      op.results.every((result) => getFirstRankAxes(result).includes(axis));
    const isReadOnce = (axis, op) =>
      op.reads.every((read) => read.tensor !== tensor || getAddedOnceAxes(tensor, read.form).includes(axis));
    const replicatedAxes = [...axisSizes.keys()].filter((axis) => !getSplitAxes(tensor.form).includes(axis));
    tensor.firstRankAxes = replicatedAxes.filter((axis) => tensor.consumers.every((op) => isReadOnce(axis, op) || isUnused(axis, op)));
  }
  return tensor.firstRankAxes;
}

function createRankTile(rank, form, stages, firstRankAxes) {
  const coordinates = getCoordinates(rank);
  const onStage = stages.includes(coordinates.get("pp") ?? 0);
  const isPresent = onStage && firstRankAxes.every((axis) => coordinates.get(axis) === 0);
  const dims = form.factors.map((dim) => dim.map((factor) => getSpan(factor, coordinates)));
  const layoutAxes = [...getSplitAxes(form), ...form.partial];
  const shard = layoutAxes.reduce((index, axis) => index * axisSizes.get(axis) + coordinates.get(axis), 0);
  const diagram = setStyle(createElement("div", `tensor ${form.partial.length ? "partial" : ""}`), {
    "--shard": `var(--c${shard % 8})`,
  });
  const isEmpty = dims.flat().some(({ length }) => !length);
  const [vertical, horizontal] = getDrawnDims(form).map((dim) => getStrips(dims[dim] ?? []));
  for (const [top, height] of isPresent && !isEmpty ? vertical : []) {
    diagram.append(...horizontal.map(([left, width]) => setStyle(createElement("i"), { top, height, left, width })));
  }
  const coordinateText = plan.mesh.map(([axis]) => `${axis}\u00a0${coordinates.get(axis)}`).join(" ");
  const text = !onStage ? "on another stage" : !isPresent ? "not held" : isEmpty ? "empty" : formatRanges(dims);
  const heading = [createElement("b", "", `rank ${rank} `), createElement("span", "muted", coordinateText)];
  const parts = [...heading, diagram, createElement("code", "", text)];
  return createElement("div", `rank ${isPresent ? "" : "absent"}`, ...parts);
}

/** Rows follow the last axis where that is short, and have up to four tiles. */
function getColumnCount(ranks) {
  const last = plan.mesh.at(-1)[1];
  return ranks <= 4 ? ranks : last === 3 ? 3 : 4;
}

function createPlacementView({ tensor, form }, stages) {
  const firstRankAxes = [...new Set([...getAddedOnceAxes(tensor, form), ...getFirstRankAxes(tensor)])];
  const ranks = [...Array(Math.min(plan.memory.length, MAX_RANKS)).keys()];
  const mesh = createElement("div", "mesh", ...ranks.map((rank) => createRankTile(rank, form, stages, firstRankAxes)));
  const [vertical, horizontal] = getDrawnDims(form);
  const notes = [
    `${form.type}, at most ${formatBytes(form.bytes)} on a rank. ${describeLayout(form)}`,
    firstRankAxes.length > 0 && ` Only the first rank along ${firstRankAxes.join(" and ")} has it, so that a sum counts it once.`,
    vertical !== undefined && ` Dim ${vertical} runs down, dim ${horizontal} across.`,
    ranks.length < plan.memory.length && ` These are the first ${ranks.length} ranks.`,
  ];
  setStyle(mesh, { "grid-template-columns": `repeat(${getColumnCount(ranks.length)}, minmax(0, 1fr))` });
  return [mesh, createElement("p", "muted", ...notes)];
}
