// The details panel of the selected op, collective or block.

function createExplanation(kind, heading, { reason, advice: hint }) {
  const container = createElement("div", `reason ${kind}`, heading, createElement("p", "", reason));
  if (hint) {
    const scope = hint.every_copy ? `in all ${hint.copies} layers` : `in this one of ${hint.copies} layers`;
    const effect = hint.copies > 1 ? `${hint.effect} (${scope})` : hint.effect;
    container.append(createElement("code", "flag", hint.flag), createElement("p", "muted", effect));
  }
  return container;
}

function createCollectiveNote(collective) {
  const { axes, stage, target } = collective;
  const route = target === null ? `over ${axes.join("+")}` : `from stage ${stage} to stage ${target}`;
  const properties = [`${collective.kind} ${route}`, collective.phase, formatTraffic(collective), describeBlock(collective.block)];
  const note = createExplanation("", createElement("b", "communication", properties.filter(Boolean).join(", ")), collective);
  const call = calls.get(collective.call);
  if (call.length > 1) {
    const bytes = formatBytes(sum(call, (collective) => collective.bytes));
    note.append(createElement("p", "muted", `It is one of ${call.length} tensors in a fused call of ${bytes}.`));
  }
  return note;
}

function describeOp(op) {
  const properties = [
    op.role !== "weight" && op.phase,
    op.nanoseconds > 0 && `${formatTime(op.nanoseconds)} of a step`,
    op.axes.length ? `divided over ${op.axes.join(" and ")}` : "not divided",
    describeBlock(op.block),
    stageCount > 1 && op.stages.length > 0 && `on ${formatStages(op.stages)}`,
  ];
  return properties.filter(Boolean).join(", ");
}

/** Returns the op's operands and then its results, each with its form (type and layout) at this op. */
const getPorts = (op) => [...op.reads, ...op.results.map((tensor) => ({ tensor, form: tensor.form }))];

/** Returns the index of the initially drawn port: the tensor that a collective moves, or else the op's first result. */
function getDefaultPort(subject) {
  if (getSubjectKind(subject) === "block") return undefined;
  const { reads, results } = subject.op ?? subject;
  const movedIndex = results.findIndex(({ name }) => name === subject.subject);
  return results.length ? reads.length + Math.max(movedIndex, 0) : 0;
}

const isInBlock = (index, block) => plan.blocks[index] === block || (index > 0 && isInBlock(plan.blocks[index].parent, block));

class DetailsPanel {
  constructor(select, selectPort) {
    Object.assign(this, { select, selectPort, view: byId("details") });
  }

  show(subject, port) {
    if (getSubjectKind(subject) === "block") return this.showBlock(subject);
    this.showOp(subject);
    this.showPort(port);
  }

  showBlock(block) {
    const ops = plan.ops.filter((op) => isInBlock(op.block, block));
    const collectives = plan.collectives.filter((collective) => isInBlock(collective.block, block));
    const properties = [
      formatCount(ops.filter((op) => op.role === "op").length, "op"),
      formatCallCount(collectives, "collective"),
      `${formatTime(sum(ops, (op) => op.nanoseconds))} of a step`,
      `runs ${block.runs} times ${hasPhases ? "for each micro-batch" : "a step"}`,
      describeBlock(block.parent),
    ];
    const contents = [...this.createLinks("Collectives", collectives), ...this.createBlockLink(block.parent)];
    const heading = [`${block.owner_type}: ${block.name}`, createElement("code", "", block.owner_name)];
    this.render(heading, properties.filter(Boolean).join(", "), createElement("div"), contents);
  }

  /** Shows `message` for a URL that matches nothing in this plan. */
  showLinkError(message) {
    this.render(["This link does not match the plan"], message, createElement("div"), []);
    Object.assign(this.view.querySelector("p"), { role: "alert" }).scrollIntoView({ block: "nearest" });
  }

  render(heading, properties, ranks, contents) {
    const title = Object.assign(createElement("h2", "", ...heading), { tabIndex: -1 });
    const section = Object.assign(createElement("div", "", ...contents), { id: "about" });
    const hadFocus = this.view.contains(document.activeElement);
    this.view.replaceChildren(title, createElement("p", "muted", properties), ranks, section);
    if (hadFocus) title.focus(); // the focused link has been removed
  }

  createBlockLink(index) {
    return this.createLinks("Inside", plan.blocks[index].item ? [plan.blocks[index]] : []);
  }

  showOp(subject) {
    const op = (this.op = subject.op ?? subject);
    this.buttons = getPorts(op).map(({ tensor, form }, index) => {
      const role = createElement("span", "muted", index < op.reads.length ? "reads" : "makes");
      const button = createElement("button", "port", role, createNameCell(tensor.name), createLayoutChip(form));
      return Object.assign(button, { onclick: () => this.selectPort(index) });
    });
    const selectedFirst = [...op.collectives].sort((a, b) => (b === subject) - (a === subject));
    const contents = [
      ...selectedFirst.map(createCollectiveNote),
      op.replication && createExplanation("replicated", createElement("b", "warning", "Replicated"), op.replication),
      createElement("h3", "", "Tensors"),
      ...this.buttons,
      ...this.createLinks("Comes from", op.reads.map(({ tensor }) => tensor.op)),
      ...this.createLinks("Goes to", op.results.flatMap((tensor) => tensor.consumers)),
      ...this.createBlockLink(op.block),
    ];
    this.ranks = createElement("div");
    this.render([op.type, createElement("code", "", op.name)], describeOp(op), this.ranks, contents);
  }

  showPort(index) {
    const { op } = this;
    const port = getPorts(op)[index];
    if (!port) return;
    this.buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === index));
    const heading = createElement("h3", "", `On the ranks, as it is ${index < op.reads.length ? "read" : "made"}`);
    const name = Object.assign(createElement("code", "", port.tensor.name), { id: "tensor-name" });
    // No stage is recorded for a condition, since it is read by every stage that runs the op.
    const stages = op.stages.length ? op.stages : port.tensor.op.stages;
    this.ranks.replaceChildren(heading, name, ...createPlacementView(port, stages));
  }

  createLinks(title, subjects) {
    const createLink = (subject) => {
      const button = createElement("button", "port link", getSubjectType(subject), createNameCell(getSubjectName(subject)));
      return Object.assign(button, { onclick: () => this.select(subject) });
    };
    const distinct = [...new Set(subjects)];
    return distinct.length ? [createElement("h3", "", title), ...distinct.map(createLink)] : [];
  }
}
