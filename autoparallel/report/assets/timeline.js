// The timeline of each stage in a step, and the list of tensors that are sent between stages.

/** Returns the time spans in program order, as in the cost model. A Send counts half on each of its two stages. */
function collectSpans() {
  const spans = [];
  function addSpan(subject, stage, length, color, recomputed = false) {
    if (length > 0) spans.push({ subject, stage, length, color, recomputed });
  }
  for (const op of plan.ops) {
    for (const [index, stage] of op.stages.entries()) {
      const collectives = op.collectives.filter((collective) => collective.target === null && collective.stage === stage);
      const communicationTime = sum(collectives, (collective) => collective.nanoseconds);
      const color = PHASE_COLORS[op.phase] ?? (op.product ? "--compute" : "--light-compute");
      const scale = Math.min(op.nanoseconds / communicationTime, 1);
      addSpan(op, stage, op.nanoseconds - communicationTime, color, index > 0);
      for (const call of collectives) addSpan(call, stage, call.nanoseconds * scale, "--communication", index > 0);
    }
    for (const send of op.collectives.filter(({ target }) => target !== null)) {
      for (const stage of [send.stage, send.target]) addSpan(send, stage, send.nanoseconds / 2, "--communication");
    }
  }
  return spans;
}

// The prediction precedes partitioning, so the rank programs may send more or less than it counts.
const PREDICTED_SENDS = { kind: "Send", subject: "that the prediction counts", phase: "forward" };

/** Returns each stage's spans, adjusted to its predicted time. A span for the missing time is also added to `spans`. */
function buildLanes(spans) {
  return Array.from({ length: stageCount }, (_, stage) => {
    const laneSpans = spans.filter((span) => span.stage === stage);
    const totalLength = sum(laneSpans, (span) => span.length);
    const busy = plan.stage_nanoseconds[stage] ?? totalLength;
    if (busy > totalLength) {
      laneSpans.push({ subject: PREDICTED_SENDS, stage, length: busy - totalLength, color: "--communication" });
      spans.push(laneSpans.at(-1));
    } else for (const span of laneSpans) span.length *= busy / totalLength;
    return { spans: laneSpans, busy };
  });
}

/** Sorts in execution order: recomputation (while the stage waits), receives, ops, sends. */
function sortSpans(spans) {
  const getOrder = ({ recomputed, subject, stage }) => {
    if (recomputed) return 0;
    if (subject.kind !== "Send") return 2;
    return subject.target === stage ? 1 : 3;
  };
  return spans.sort((a, b) => getOrder(a) - getOrder(b));
}

/**
 * One stage works at a time, and each micro-batch follows the last by the slowest stage's time.
 * Sets each span's `duration` and its `starts`, one for each micro-batch, and returns the total length.
 */
function scheduleInference(spans, lanes) {
  const period = Math.max(...lanes.map(({ busy }) => busy));
  function setStart(span, start) {
    span.starts = Array.from({ length: plan.micro_batches }, (_, batch) => start + batch * period);
    span.duration = span.length;
  }
  let time = 0;
  function runSpan(span) {
    setStart(span, time);
    time += span.length;
  }
  if (sends.some((send) => send.target < send.stage)) {
    for (const span of spans) {
      if (span.recomputed) setStart(span, Math.max(time - span.length, 0));
      else runSpan(span);
    }
  } else {
    for (const lane of lanes) {
      time = Math.max(time - sum(lane.spans, (span) => (span.recomputed ? span.length : 0)), 0);
      sortSpans(lane.spans).forEach(runSpan);
    }
  }
  return time + (plan.micro_batches - 1) * period;
}

/** Like `scheduleInference`, with the 1F1B schedule (one forward, one backward) and a concurrent update on all stages. */
function scheduleTraining(spans, lanes) {
  for (const span of spans) Object.assign(span, { starts: [], duration: span.length / getPassCount(span.subject) });
  const stages = lanes.map((lane) => ({
    spansByPhase: Map.groupBy(sortSpans(lane.spans), (span) => span.subject.phase ?? "forward"),
    ends: { forward: [], backward: [], update: [] }, // by micro-batch
    time: 0,
  }));
  function runPhase(stage, phase, readyTime) {
    stage.time = Math.max(stage.time, readyTime);
    for (const span of stage.spansByPhase.get(phase) ?? []) {
      span.starts.push(stage.time);
      stage.time += span.duration;
    }
    stage.ends[phase].push(stage.time);
  }
  const isRunning = ({ ends }) => ends.backward.length < plan.micro_batches;
  while (stages.some(isRunning)) {
    for (const [index, stage] of stages.entries()) {
      const { forward, backward } = stage.ends;
      const isForward = forward.length < Math.min(plan.micro_batches, backward.length + stageCount - index);
      const [phase, source] = isForward ? ["forward", stages[index - 1]] : ["backward", stages[index + 1]];
      const readyTime = source ? source.ends[phase][stage.ends[phase].length] : 0;
      if (isRunning(stage) && readyTime !== undefined) runPhase(stage, phase, readyTime);
    }
  }
  const updateStart = Math.max(...stages.map(({ time }) => time));
  for (const stage of stages) runPhase(stage, "update", updateStart);
  return Math.max(...stages.map(({ time }) => time));
}

function buildSchedule() {
  const spans = collectSpans();
  const lanes = buildLanes(spans);
  return { spans, lanes, length: (hasPhases ? scheduleTraining : scheduleInference)(spans, lanes) || 1 };
}

function describeStageTimes() {
  const count = plan.micro_batches;
  if (count === 1) return "";
  if (hasPhases) return ` Times are for the whole step: ${count} micro-batches and the update.`;
  return ` There are ${count} micro-batches; stage times are for ${plan.lacks_phases ? "one of them" : "an uncut step"}.`;
}

function showTransfers(select) {
  const createButton = (send) => {
    const properties = [send.phase, formatTraffic(send), describeBlock(send.block)].filter(Boolean).join(", ");
    const route = createElement("b", "communication", `${send.stage} → ${send.target}`);
    const button = createElement("button", "port", route, createNameCell(send.subject), createElement("span", "muted", properties));
    return Object.assign(button, { onclick: () => select(send) });
  };
  const getStepBytes = ({ bytes, runs }) => bytes * runs;
  const ordered = sends.toSorted((a, b) => a.stage - b.stage || a.target - b.target || getStepBytes(b) - getStepBytes(a));
  const totals = [...Map.groupBy(ordered, ({ stage }) => stage)].map(
    ([stage, stageSends]) => `stage ${stage} sends ${formatBytes(sum(stageSends, getStepBytes))}`,
  );
  byId("sent").textContent = `In a step, ${totals.join(", ")}`;
  byId("cuts").hidden = !sends.length;
  byId("crossings").append(...ordered.map(createButton));
}

class Timeline {
  static AXIS_HEIGHT = 16;
  static LEGEND = [
    ...(hasPhases ? Object.entries(PHASE_COLORS) : [["products", "--compute"], ["other ops", "--light-compute"]]),
    ["collectives", "--communication"],
  ];

  constructor(select) {
    Object.assign(this, buildSchedule(), { canvas: byId("timeline") });
    this.laneHeight = Math.max(Math.min(Math.floor(80 / stageCount), 64), 16);
    this.canvas.style.height = `${stageCount * this.laneHeight + Timeline.AXIS_HEIGHT}px`;
    this.canvas.onmousemove = (event) => this.showStatus(this.findSpan(event));
    this.canvas.onmouseleave = () => this.showStatus();
    this.canvas.onclick = (event) => {
      const span = this.findSpan(event);
      if (span && span.subject !== PREDICTED_SENDS) select(span.subject);
    };
    new ResizeObserver(() => this.draw()).observe(this.canvas);
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.draw();
    byId("timeline-legend").append(...Timeline.LEGEND.map((entry) => createLegendEntry(...entry)));
    this.drawLabels();
    this.showStatus();
  }

  drawLabels() {
    const slowest = maxBy(this.lanes, ({ busy }) => busy);
    const labels = this.lanes.map((lane, stage) => {
      const time = stageCount > 1 && createElement("b", "", ` ${formatTime(lane.busy)}`);
      const note = stageCount > 1 && lane === slowest && createElement("span", "communication", " slowest");
      const name = createElement("span", "muted", stageCount > 1 ? `stage ${stage}` : "each rank");
      const label = createElement("div", "", name, time, note);
      return setStyle(label, { height: `${this.laneHeight}px`, "line-height": `${this.laneHeight - 3}px` });
    });
    byId("stages").append(...labels);
  }

  get scale() {
    return this.canvas.clientWidth / this.length;
  }

  findSpan({ offsetX, offsetY }) {
    const [stage, time] = [Math.floor(offsetY / this.laneHeight), offsetX / this.scale];
    const isRunning = ({ starts, duration }) => starts.some((start) => start <= time && time < start + duration);
    return this.spans.find((span) => span.stage === stage && isRunning(span));
  }

  showStatus(span) {
    const communicationTime = sum(this.spans, (candidate) => (candidate.color === "--communication" ? candidate.length : 0));
    const percent = Math.round((100 * communicationTime) / (sum(this.spans, (candidate) => candidate.length) || 1));
    const { kind, type, subject, name } = span?.subject ?? {};
    byId("time-summary").textContent = `Collectives take ${percent}% of the work.${describeStageTimes()}`;
    const text = span && `${kind ?? type} ${subject ?? name}: ${formatTime(span.length)}`;
    byId("hovered").replaceChildren(text ? createNameCell(text) : "Click to choose an op.");
  }

  highlight(subject) {
    const span = this.spans.find((candidate) => candidate.subject === subject);
    const formatPercent = (time) => `${(100 * time) / this.length}%`;
    byId("highlight").hidden = !span;
    if (!span) return;
    const [left, width] = [formatPercent(span.starts[0]), formatPercent(span.duration)];
    setStyle(byId("highlight"), { left, width, top: `${span.stage * this.laneHeight}px`, height: `${this.laneHeight - 3}px` });
  }

  draw() {
    const { canvas, laneHeight } = this;
    const [context, style] = [canvas.getContext("2d"), getComputedStyle(canvas)];
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
    context.scale(devicePixelRatio, devicePixelRatio);
    const setColor = (color) => (context.fillStyle = style.getPropertyValue(color));
    context.font = `11px ${style.fontFamily}`;
    context.textBaseline = "middle";
    setColor("--inset");
    for (let stage = 0; stage < stageCount; stage++) context.fillRect(0, stage * laneHeight, canvas.clientWidth, laneHeight - 3);
    setColor("--muted");
    for (let tick = 0; tick <= 2; tick++) {
      context.textAlign = ["left", "center", "right"][tick];
      const text = tick ? formatTime((plan.step_nanoseconds * tick) / 2) : "0";
      context.fillText(text, (canvas.clientWidth * tick) / 2, stageCount * laneHeight + 7);
    }
    context.resetTransform();
    for (const [stage, { spans }] of this.lanes.entries()) this.drawLane(context, setColor, stage, spans);
  }

  /** Most spans are narrower than a pixel and would fade, so each pixel column stacks its colors by coverage. */
  drawLane(context, setColor, stage, spans) {
    const { width } = this.canvas;
    const [height, bottom] = [this.laneHeight - 3, (stage + 1) * this.laneHeight - 3].map((size) => size * devicePixelRatio);
    const filled = new Float64Array(width);
    for (const color of new Set(["--communication", ...Timeline.LEGEND.map(([, color]) => color)])) {
      setColor(color);
      const colorSpans = spans.filter((span) => span.color === color);
      for (const parity of [0, 1]) {
        const coverage = new Float64Array(width);
        for (const { starts, duration } of colorSpans) {
          for (let batch = parity; batch < starts.length; batch += 2) {
            const left = (starts[batch] / this.length) * width;
            const right = Math.min(left + (duration / this.length) * width, width);
            for (let x = Math.floor(left); x < right; x++) coverage[x] += Math.min(right, x + 1) - Math.max(left, x);
          }
        }
        context.globalAlpha = parity ? 0.6 : 1;
        for (const [x, fraction] of coverage.entries()) {
          filled[x] += fraction;
          context.fillRect(x, bottom - filled[x] * height, 1, fraction * height);
        }
      }
    }
  }
}
