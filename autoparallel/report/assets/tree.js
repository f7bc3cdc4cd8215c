// Builds the tree of layers, blocks, ops and collectives, and the contents of its rows.

/** Returns a predicate, to call in listing order, that is true for a stage's first op. Each If branch has its own cut. */
function createCutDetector() {
  const startBlocks = new Map([[0, [0]]]);
  const areBranches = (a, b) =>
    a !== b && a.owner_type === "If" && a.parent === b.parent && a.owner_name === b.owner_name;
  return (op, block) => {
    if (op.stages.length !== 1 || !["op", "weight"].includes(op.role)) return false;
    const previousBlocks = startBlocks.get(op.stages[0]) ?? [];
    const isStart = previousBlocks.every((other) => areBranches(plan.blocks[other], plan.blocks[block]));
    if (isStart) startBlocks.set(op.stages[0], [...previousBlocks, block]);
    return isStart;
  };
}

/** Returns a tree of groups whose leaves are the cuts, ops and collectives. Sets each subject's `item`. */
function buildTree() {
  const root = { children: [], open: true, depth: -1 };
  const addItem = (parent, item) => parent.children[parent.children.push({ ...item, parent, depth: parent.depth + 1 }) - 1];
  const addGroup = (parent, kind, name, properties) =>
    addItem(parent, { kind, name, children: [], open: false, nanoseconds: 0, collectives: [], stages: new Set(), ...properties });
  function enterBlock(parent, block, from) {
    if (block === from) return parent;
    const { parent: ancestor, owner_type, owner_name, name } = plan.blocks[block];
    const container = enterBlock(parent, ancestor, from);
    const [last, subject] = [container.children.at(-1), plan.blocks[block]];
    if (last?.subject === subject) return last;
    const item = addGroup(container, `${owner_type}: ${name}`, owner_name, { subject });
    subject.item ??= item;
    return item;
  }
  function addSubject(parent, subject) {
    subject.item = addItem(parent, { subject });
    for (let ancestor = parent; ancestor !== root; ancestor = ancestor.parent) {
      if (subject.op) ancestor.collectives.push(subject);
      else ancestor.nanoseconds += subject.nanoseconds;
      if (subject.role === "op" && subject.stages.length === 1) ancestor.stages.add(subject.stages[0]);
    }
  }
  const startsStage = createCutDetector();
  for (const layer of plan.layers) {
    const [count, size] = [layer.copies.length, formatCount(layer.ops, "op")];
    const [container, { phase }] = [enterBlock(root, layer.block, 0), layer];
    const layerGroup = count > 1 ? addGroup(container, `${count} layers of ${size}`, layer.title, { phase }) : container;
    for (const [index, copy] of layer.copies.entries()) {
      const isSmall = copy.length <= 8 || plan.layers.length === 1;
      const [kind, title] = count > 1 ? [`Layer ${index + 1}`, ""] : [size, layer.title];
      const copyGroup = count > 1 || !isSmall ? addGroup(layerGroup, kind, title, { phase }) : layerGroup;
      const layerCollectives = layer.collectives[index];
      for (const [position, block] of copy) {
        const [op, parent] = [plan.ops[position], enterBlock(copyGroup, block, layer.block)];
        const getCollectives = (side) =>
          layerCollectives
            .filter(([, opIndex, before]) => opIndex === position && before === side)
            .map(([row]) => plan.collectives[row]);
        if (startsStage(op, block)) addItem(parent, { cut: op.stages[0] });
        for (const subject of [...getCollectives(true), op, ...getCollectives(false)]) addSubject(parent, subject);
      }
    }
  }
  return root;
}

function createRowContents(item) {
  const { subject } = item;
  const createCells = (classes, kind, name, chip, figure, stages = []) => [
    classes,
    createElement("span", "kind", kind),
    createNameCell(name),
    subject?.role !== "weight" && createPhaseLabel((subject ?? item).phase),
    stageCount > 1 && stages.length > 0 && createElement("span", "stage", formatStages(stages)),
    chip,
    createElement("span", "figure", figure),
  ];
  if (item.cut) return ["cut", createElement("span", "kind", `Cut: stage ${item.cut} begins`)];
  if (item.children) {
    const { collectives } = item;
    const chip = collectives.length > 0 && createElement("span", "chip partial", formatCallCount(collectives, "collective"));
    return createCells("group", item.kind, item.name, chip, formatTime(item.nanoseconds), [...item.stages]);
  }
  if (subject.op) {
    const route = subject.target === null ? `over ${subject.axes.join("+")}` : `stage ${subject.stage} → ${subject.target}`;
    const chip = createElement("span", "chip partial", calls.get(subject.call).length > 1 ? `${route}, fused` : route);
    return createCells("collective", subject.kind, subject.subject, chip, formatBytes(subject.bytes));
  }
  const form = (subject.results[0] ?? subject.reads[0])?.form;
  const isReplicated = subject.replication && subject.role === "op";
  const classes = `${subject.role} ${subject.product ? "product" : ""} ${isReplicated ? "replicated" : ""}`;
  const figure = subject.role === "weight" ? formatBytes(form.bytes) : subject.nanoseconds > 0 && formatTime(subject.nanoseconds);
  return createCells(classes, subject.type, subject.name, form && createLayoutChip(form), figure, subject.stages);
}

function getSearchText(subject) {
  const { kind, type, name, phase, results, replication } = subject;
  const getTerms = {
    block: () => [subject.owner_type, name, subject.owner_name, "block"],
    collective: () => [kind, subject.subject, phase, "collective", calls.get(subject.call).length > 1 && "fused"],
    op: () => [type, name, phase, replication && "replicated", ...results.flatMap(({ name, form }) => [name, form.layout])],
  }[getSubjectKind(subject)];
  return getTerms().filter(Boolean).join(" ").toLowerCase();
}
