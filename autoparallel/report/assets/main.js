// Initializes the page, and synchronizes the selection between all views and the URL.

const selection = { subject: undefined, port: undefined };

function showSubject(subject, port = getDefaultPort(subject)) {
  Object.assign(selection, { subject, port });
  details.show(subject, port);
  graph.reveal(subject.item);
  timeline.highlight(subject);
}

function showLinkError(message) {
  Object.assign(selection, { subject: undefined, port: undefined });
  details.showLinkError(message);
  graph.clearCursor();
  timeline.highlight(undefined);
}

function saveView(action) {
  urlState.saveView({ query: byId("search").value, ...selection }, action);
}

/** `subject` is undefined for a search without a match, which leaves the selection unchanged. */
function select(subject, action) {
  if (subject) showSubject(subject);
  saveView(action);
}

function selectPort(port) {
  details.showPort((selection.port = port));
  saveView();
}

/** Returns the collective with the highest time over all copies of its layer or, without collectives, the slowest op. */
function findCostliestSubject() {
  const firstCopyOps = plan.layers.flatMap(({ copies }) => copies[0].map(([op]) => [plan.ops[op], copies.length]));
  const collectives = firstCopyOps.flatMap(([op, count]) => op.collectives.map((collective) => [collective, count]));
  return maxBy(collectives.length ? collectives : firstCopyOps, ([subject, count]) => subject.nanoseconds * count)?.[0];
}

function restoreView({ query, subject, port, error }) {
  byId("search").value = query;
  const firstMatch = graph.search(query);
  const selected = subject ?? (query.trim() ? firstMatch : findCostliestSubject());
  if (error) showLinkError(error);
  else if (selected) showSubject(selected, port);
  else if (query) showLinkError(`Nothing in this plan matches '${query}'.`);
}

showHeader();
showMemory();
showTransfers(select);
const timeline = new Timeline(select);
const graph = new GraphView(select);
const details = new DetailsPanel(select, selectPort);
const urlState = new UrlState(restoreView);
urlState.applyFragment();
