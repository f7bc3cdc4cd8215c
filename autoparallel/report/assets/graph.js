// The graph in program order, with its edges in the margin. Blocks and layers can be expanded and collapsed.
// Only the visible rows are in the DOM, so the drawing time barely depends on the model size.

class GraphView {
  /** `select` receives the selected subject and, for a repeated action such as typing, the action's name. */
  constructor(select) {
    Object.assign(this, { select, root: buildTree(), view: byId("graph"), cursor: null, matches: new Set() });
    this.items = [];
    const collect = (item) => item.children?.forEach((child) => (this.items.push(child), collect(child)));
    collect(this.root);
    this.view.addEventListener("scroll", () => this.draw());
    this.view.addEventListener("keydown", (event) => this.handleKey(event));
    new ResizeObserver(() => this.resize()).observe(this.view);
    byId("open-all").onclick = () => this.setAllOpen(true);
    byId("close-all").onclick = () => this.setAllOpen(false);
    byId("search").addEventListener("input", ({ target }) => this.select(this.search(target.value), "typing"));
    byId("search").addEventListener("keydown", ({ key, shiftKey, isComposing }) => {
      if (key === "Enter" && !isComposing) this.selectNextMatch(shiftKey ? -1 : 1);
    });
    this.resize();
  }

  /** Reads the row height and the margin width, which the style sheet derives from the window width. */
  resize() {
    const style = getComputedStyle(this.view);
    const previousHeight = this.rowHeight;
    [this.rowHeight, this.margin] = ["--row", "--margin"].map((name) => parseFloat(style.getPropertyValue(name)));
    this.updateLayout();
    if (this.cursor && previousHeight !== this.rowHeight) this.scrollToCursor();
  }

  setAllOpen(open) {
    for (const item of this.items) item.open = open;
    this.updateLayout();
  }

  /** Assigns a row to each item. An item in a collapsed group, and its edges, use the row of that group. */
  updateLayout() {
    this.rows = [];
    for (const item of this.items) {
      item.hidden = item.parent.hidden || !item.parent.open;
      item.row = item.hidden ? item.parent.row : this.rows.push(item) - 1;
    }
    const edges = new Map();
    const addEdge = (from, to) => from.row !== to.row && edges.set(from.row * this.rows.length + to.row, [from.row, to.row]);
    for (const op of plan.ops) {
      for (const collective of op.collectives) addEdge(op.item, collective.item);
      for (const { tensor, form } of op.reads) {
        const isTransfer = ({ subject, stage }) => subject === tensor.name && (form !== tensor.form || !op.stages.includes(stage));
        addEdge((tensor.op.collectives.findLast(isTransfer) ?? tensor.op).item, op.item);
      }
    }
    this.edges = [...edges.values()].map((rows) => rows.sort((a, b) => a - b));
    byId("extent").style.height = `${this.rows.length * this.rowHeight}px`;
    this.draw();
  }

  draw() {
    const { rowHeight, margin } = this;
    const first = Math.max(Math.floor(this.view.scrollTop / rowHeight) - 4, 0);
    const rows = this.rows.slice(first, first + Math.ceil(this.view.clientHeight / rowHeight) + 8);
    setStyle(byId("rows"), { top: `${first * rowHeight}px` }).replaceChildren(...rows.map((item) => this.createRow(item)));
    const curves = { plain: new Set(), selected: new Set() };
    for (const [from, to] of this.edges) {
      if (to < first || from >= first + rows.length) continue;
      const [top, bottom] = [from, to].map((row) => (Math.min(Math.max(row - first, -4), rows.length + 4) + 0.5) * rowHeight);
      const x = margin - Math.min(Math.round((margin / 9.5) * Math.log2(to - from)), margin - 6);
      const bend = Math.min((bottom - top) / 2, rowHeight);
      const kind = [from, to].includes(this.cursor?.row) ? "selected" : "plain";
      const [out, back] = [`Q${x} ${top} ${x} ${top + bend}`, `Q${x} ${bottom} ${margin} ${bottom}`];
      curves[kind].add(`M${margin} ${top}${out}V${bottom - bend}${back}`);
    }
    const edges = setStyle(byId("edges"), { top: `${first * rowHeight}px`, height: `${rows.length * rowHeight}px` });
    edges.replaceChildren();
    for (const [kind, segments] of Object.entries(curves)) {
      const path = edges.appendChild(document.createElementNS(edges.namespaceURI, "path"));
      path.setAttribute("class", kind);
      path.setAttribute("d", [...segments].join(""));
    }
  }

  createRow(item) {
    const [classes, ...cells] = createRowContents(item);
    const marks = `${item === this.cursor ? "selected" : ""} ${this.matches.has(item) ? "match" : ""}`;
    const row = setStyle(createElement("div", `row ${classes} ${marks}`, ...cells), { "--depth": item.depth });
    if (item === this.cursor) row.id = "cursor";
    Object.assign(row, { role: "treeitem", ariaLevel: item.depth + 1, ariaSelected: item === this.cursor });
    if (item.children) row.ariaExpanded = item.open;
    row.onclick = () => {
      item.open = !item.open;
      this.selectItem(item);
    };
    return row;
  }

  selectItem(item, action) {
    if (!item.subject) return this.reveal(item);
    item.subject.item = item; // a block that spans several layers has several items
    this.select(item.subject, action);
  }

  clearCursor() {
    this.cursor = null;
    this.showMatchCount();
    this.draw();
  }

  reveal(item) {
    this.cursor = item;
    for (let ancestor = item.parent; ancestor; ancestor = ancestor.parent) ancestor.open = true;
    if (item.hidden || item.children) this.updateLayout();
    this.showMatchCount();
    this.scrollToCursor();
  }

  scrollToCursor() {
    const [{ rowHeight, cursor }, { scrollTop, clientHeight }] = [this, this.view];
    const top = cursor.row * rowHeight;
    if (top < scrollTop || top + rowHeight > scrollTop + clientHeight) {
      this.view.scrollTop = Math.max(cursor.row - Math.floor(clientHeight / rowHeight / 2), 0) * rowHeight;
    }
    this.draw();
  }

  handleKey(event) {
    const { cursor, rows } = this;
    const page = Math.floor(this.view.clientHeight / this.rowHeight);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity }[event.key];
    const open = { ArrowRight: true, ArrowLeft: false, Enter: !cursor?.open }[event.key];
    if (!rows.length || event.altKey || event.ctrlKey || event.metaKey || (!step && open === undefined)) return;
    event.preventDefault();
    if (!cursor) this.selectItem(rows[0], "arrows");
    else if (step) this.selectItem(rows[Math.min(Math.max(cursor.row + step, 0), rows.length - 1)], "arrows");
    else if (cursor.children && cursor.open !== open) this.selectItem(Object.assign(cursor, { open }));
    else if (event.key === "ArrowLeft" && cursor.depth) this.selectItem(cursor.parent);
  }

  /** Marks the matches, and returns the first. */
  search(query) {
    const words = query.toLowerCase().split(/\s+/).filter(Boolean);
    const isMatch = (item) => words.every((word) => (item.text ??= getSearchText(item.subject)).includes(word));
    this.matches = new Set(words.length ? this.items.filter((item) => item.subject && isMatch(item)) : []);
    this.searching = words.length > 0;
    this.showMatchCount();
    this.draw();
    return [...this.matches][0]?.subject;
  }

  showMatchCount() {
    const [index, count] = [[...this.matches].indexOf(this.cursor), this.matches.size];
    const text = index >= 0 ? `${index + 1} of ${count}` : count ? `${count} found` : "no match";
    byId("match-count").textContent = this.searching ? text : "";
  }

  /** Selects the next match after the cursor, or the previous one if `direction` is negative. */
  selectNextMatch(direction) {
    const cursorIndex = this.items.indexOf(this.cursor);
    const order = [...this.items.slice(cursorIndex + 1), ...this.items.slice(0, Math.max(cursorIndex, 0))];
    const next = (direction > 0 ? order : order.reverse()).find((item) => this.matches.has(item));
    if (next) this.selectItem(next, "matches");
  }
}
