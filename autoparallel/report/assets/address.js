// Stores the search query and the selection in the URL fragment, so that a view supports links, reload and Back.
// The fragment has names and not indices, so it also applies to another plan of the same model.

const SUBJECT_TABLES = { op: plan.ops, collective: plan.collectives, block: plan.blocks };

/** Only subjects that have a row in the graph can be selected. */
function findSubjects(kind, name) {
  return SUBJECT_TABLES[kind].filter((subject) => subject.item && getSubjectName(subject) === name);
}

/** `type` and `of` let `parseFragment` detect that the name refers to something else in another plan. */
function formatFragment({ query, subject, port }) {
  const fields = new URLSearchParams(query ? { search: query } : {});
  if (subject) {
    const [kind, name] = [getSubjectKind(subject), getSubjectName(subject)];
    const matches = findSubjects(kind, name);
    fields.set(kind, name);
    fields.set("type", getSubjectType(subject));
    if (matches[0] !== subject) fields.set("nth", matches.indexOf(subject));
    if (matches.length > 1) fields.set("of", matches.length);
    if (port !== getDefaultPort(subject)) fields.set("tensor", port);
  }
  return `#${fields}`.replaceAll("%2F", "/");
}

/** Returns the search with either the selection or an `error`. Any other fragment, as in plan.html#lm_head, is a search. */
function parseFragment(fragment) {
  const fields = new URLSearchParams(fragment.slice(1));
  if (!/^#(search|op|collective|block)=/.test(fragment)) return { query: [...fields.keys()].join(" ") };
  const query = fields.get("search") ?? "";
  const kind = Object.keys(SUBJECT_TABLES).find((key) => fields.has(key));
  return kind ? { query, ...resolveSelection(kind, fields) } : { query };
}

function resolveSelection(kind, fields) {
  const [name, type, nth, tensor] = [kind, "type", "nth", "tensor"].map((key) => fields.get(key));
  const matches = findSubjects(kind, name);
  if (!matches.length) return { error: `This plan has no ${kind} named '${name}'.` };
  const expectedCount = Number(fields.get("of") ?? (type === null ? matches.length : 1));
  const subject = matches[Number(nth)];
  if (!subject || matches.length !== expectedCount) {
    return { error: `This plan has ${formatCount(matches.length, kind)} named '${name}', and the link is for another number.` };
  }
  if (type !== null && type !== getSubjectType(subject)) {
    return { error: `The ${kind} '${name}' has the type ${getSubjectType(subject)} in this plan, and ${type} in the link.` };
  }
  if (tensor === null) return { subject };
  const hasTensor = kind !== "block" && getPorts(subject.op ?? subject)[Number(tensor)];
  return hasTensor ? { subject, port: Number(tensor) } : { error: `The ${kind} '${name}' has no tensor ${tensor}.` };
}

class UrlState {
  constructor(onChange) {
    this.onChange = onChange;
    addEventListener("hashchange", () => this.applyFragment());
  }

  applyFragment() {
    this.action = undefined;
    this.onChange(parseFragment(location.hash));
  }

  /** Consecutive updates with the same `action`, such as typing a word, form one history entry. */
  saveView(view, action) {
    const fragment = formatFragment(view);
    if (fragment === location.hash) return;
    const isSameAction = action && action === this.action;
    this.action = action;
    try {
      history[isSameAction ? "replaceState" : "pushState"](null, "", fragment);
    } catch (error) {
      // A notebook's iframe has no URL of its own, and some browsers rate-limit URL changes.
      if (error.name !== "SecurityError") throw error;
    }
  }
}
