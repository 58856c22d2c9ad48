// The panel beside the graph, which explains an edge, lists an item's edges, or lists what a search found.

const MAX_NAMES = 6;
const MAX_ENTRIES = 50;

function showInPanel(...children) {
  byId("panel").replaceChildren(...children.flat().filter(Boolean));
  byId("panel").scrollTop = 0;
}

function crowdNotice(edges) {
  const text = `${counted(edges.length, "arrow")} are too many to draw at once. Point at a name, or click it.`;
  return edges.length > MAX_EDGES && html("p", { class: "notice" }, text);
}

function showHelp(edges) {
  showInPanel(crowdNotice(edges), byId("help").content.cloneNode(true));
  byId("use-notes").append(...useNotes.map((note) => html("li", {}, `${note[0].toUpperCase()}${note.slice(1)}.`)));
}

function showFound(found, on) {
  const result = (item) => html("button", { class: "entry", click: () => on.focus(item) }, item.name);
  showInPanel(html("h2", {}, found.length ? counted(found.length, "name") : "No name matches"), paged(found, result));
}

function showItem(item, edges, on) {
  const inside = (other) => other === item || other.group === item;
  const listed = (title, own, name) =>
    own.length > 0 && [html("h3", {}, title), ...paged(own, (edge) => edgeEntry(edge, name(edge), on))];
  const having = (from, to) => edges.filter((edge) => inside(edge.from) === from && inside(edge.to) === to);
  const within = ({ from, to }) => (from === to ? from.name : `${from.label} → ${to.label}`);
  showInPanel(
    crowdNotice(edges),
    html("h2", {}, item.name),
    html("div", { class: "faint" }, aboutItem(item)),
    item.members.length > 1 && !item.isHub && !item.expanded &&
      html("p", {}, html("button", { click: () => on.expand(item, true) }, "Expand")),
    listed("Reached by", having(false, true), (edge) => edge.nameOf("sources")),
    listed("Reaches", having(true, false), (edge) => edge.nameOf("destinations")),
    listed(item.group ? "Between replicas" : "Within", having(true, true), within),
    !edges.length && html("p", {}, "It has no connection to show."),
  );
}

function aboutItem(item) {
  if (item.isHub && item !== clusterHub) return "What every workload of this namespace has in common.";
  if (item.isHub) return "Two thirds of the workloads, or some in two thirds of the namespaces.";
  if (!item.group) return counted(item.members.length, { outside: "range", foreign: "end" }[item.kind] ?? item.kind);
  if (item.otherMesh) return `Not enrolled, and left to ${item.otherMesh}`;
  if (item.kind === "workload") return item.mesh === "disabled" ? "Not enrolled" : `Enrolled, in ${item.mesh}`;
  if (item.kind === "name") return "A DNS name, shown for the workloads that have a rule for it";
  if (item.kind === "foreign") return item.identity ? "A foreign identity" : "Any other identity of its trust domain";
  return item.kind === "node" ? "A node, and its hostNetwork pods" : "Addresses that no pod or node has";
}

function edgeEntry(edge, name, on) {
  const [lit, unlit] = [() => on.light((other) => other === edge), () => on.light(null)];
  return html(
    "button",
    { class: "entry", click: () => on.explain(edge), pointerenter: lit, pointerleave: unlit, focus: lit, blur: unlit },
    html("i", { class: `line ${edge.cssClass}` }),
    html("span", {}, name),
    html("span", { class: "faint" }, edge.ports.length > 2 ? "various ports" : edge.ports.join("; ")),
  );
}

function showEdge(edge, back) {
  const single = edge.from.group && edge.to.group;
  const part = ([block, { sources, destinations, uses, hasUnknown }]) =>
    html(
      "section",
      {},
      !single && html("dl", {}, term("From", names(sources)), term("To", names(destinations))),
      block.portResults.map((result) => explained(result, hasUse && useOf(result, uses, hasUnknown, single))),
    );
  showInPanel(
    html("h2", {}, `${edge.from.name} → ${edge.to.name}`),
    !single && html("div", { class: "faint" }, `${counted(edge.pairs, "pair")} of ends`),
    paged([...edge.parts], part),
    html("p", {}, html("button", { click: back }, "Back")),
  );
}

/** What was seen on the ports of one result. `single` says that the edge has only one pair, which needs no naming. */
function useOf(result, uses, hasUnknown, single) {
  const own = uses.filter((use) => use.portResult === result);
  if (!own.length) return [hasUnknown ? "not known" : html("b", { class: "denial" }, "not seen")];
  return paged(own, ({ from, to, port, protocol, count, sampled, lastSeen }) =>
    html(
      "div",
      {},
      !single && html("div", {}, `${from.name} → ${to.name}`),
      html("b", {}, `${port}/${protocol}`),
      count ? `: ${sampled ? "at least " : ""}${counted(count, "connection")}` : ": kept open",
      html("div", { class: "faint" }, `last seen ${lastSeen}`),
    ),
  );
}

function explained({ ports, mtls, ambient, egress, ingress, audit }, use) {
  return html(
    "div",
    { class: `port-result ${mtls ? "mtls" : "plain"}` },
    html("span", { class: "badge" }, mtls ? "mTLS" : ambient ? "Istio" : "no mTLS"),
    html("b", {}, ports === "all" ? "all ports" : ports),
    html(
      "dl",
      {},
      ambient === "ztunnel" && term("Ambient", "Between two ambient pods, only port 15008 is decided."),
      use && term("Use", ...use),
      term("Egress", reason(egress)),
      term("Ingress", reason(ingress)),
      audit && term("Audit", html("b", { class: "denial" }, `would deny ${audit.direction}`), reason(audit)),
    ),
  );
}

function reason({ step, kind, policy, rule }) {
  const detail = rule ? `step ${step}, rule ${rule}` : `step ${step}`;
  if (!policy) return html("div", {}, "no policy, ", html("span", { class: "faint" }, detail));
  return html("div", {}, `${kind} `, html("b", {}, policy), html("div", { class: "faint" }, detail));
}

const term = (name, ...value) => [html("dt", {}, name), html("dd", {}, ...value)];

function names(some) {
  const all = namesOf(some);
  if (all.length <= MAX_NAMES) return all.join(", ");
  const summary = `${all.slice(0, MAX_NAMES / 2).join(", ")} and others, ${some.size} in all`;
  return html("details", {}, html("summary", {}, summary), all.slice(MAX_NAMES / 2).join(", "));
}

/** Renders the first MAX_ENTRIES values, and a button that shows the next ones. */
function paged(values, render) {
  const rest = values.slice(MAX_ENTRIES);
  const more = (event) => event.target.replaceWith(...paged(rest, render));
  const first = values.slice(0, MAX_ENTRIES).map(render);
  return rest.length ? [...first, html("button", { click: more }, `${rest.length} more`)] : first;
}
