// Turns the data that page.py embeds into the items and edges that are drawn.
//
// An end is a workload, a node, a range of outside addresses, a foreign identity or a DNS name. A block says that each
// of some ends can reach each of some others, on certain ports.
//
// An item is something that an arrow can start or stop at: a collapsed group, one end of an expanded group, or a hub.
// An edge gathers all the allowed pairs from one item's ends to another's.
//
// A hub stands for most of the cluster, or for all of one namespace. If most workloads reach one end on the same ports,
// as they do with DNS, those pairs are drawn as one arrow from the cluster's hub. If all of a namespace's do, as where
// it is open within itself, they are one arrow from that namespace's hub. The same goes for one end that reaches them.
// A pair that was really used keeps its own arrow, unless the hub's other workloads have used that end too.

const { ends, portResults, blocks, notes, useNotes } = JSON.parse(byId("data").textContent);

// This share of the workloads, or of the namespaces, counts as most of the cluster, if there are more than FEW in all.
const COMMON_SHARE = 2 / 3;
const FEW = 7;
const MIN_HUB_SIZE = 4; // a namespace with fewer workloads has no hub

const workloads = ends.filter((end) => end.kind === "workload");

const GROUP_NAMES = { node: "Nodes", outside: "Outside", foreign: "Foreign", name: "DNS names" };

/** An end's name within its group. Most workloads are Deployments, so that kind goes without saying. */
const shortName = ({ name, namespace }) =>
  (namespace ? name.slice(namespace.length + 1).replace(/^deploy\//, "") : name);

/** A group for each namespace, and one for each other kind of end. */
const groups = [...Map.groupBy(ends, (end) => `${end.kind} ${end.namespace}`).values()].map((members) => {
  const { kind, namespace } = members[0];
  const group = { name: namespace ?? GROUP_NAMES[kind], kind, members, expanded: false };
  for (const end of members) {
    Object.assign(end, { group, members: [end], label: shortName(end) });
  }
  return group;
});

const namespaces = groups.filter((group) => group.kind === "workload");

const clusterHub = { name: "Most of the cluster", members: workloads, isHub: true };
for (const group of namespaces) group.hub = { name: `All of ${group.name}`, members: group.members, isHub: true };
const hubs = [clusterHub, ...namespaces.map((group) => group.hub)];

const itemOf = (end) => (end.group.expanded ? end : end.group);

for (const block of blocks) {
  block.from = block.from.map((index) => ends[index]);
  block.to = block.to.map((index) => ends[index]);
  block.portResults = block.portResults.map((index) => portResults[index]);
  block.mtls = block.portResults.some((result) => result.mtls);
  block.audited = block.portResults.some((result) => result.audit);
  block.uses = new Map(); // by source and then destination
  for (const use of block.used ?? []) {
    Object.assign(use, { from: ends[use.from], to: ends[use.to], portResult: portResults[use.portResult] });
    getOrAdd(getOrAdd(block.uses, use.from, () => new Map()), use.to, () => []).push(use);
  }
}

/** Whether the page was given any flows. */
const hasUse = blocks.some((block) => block.used);

const usesOf = (source, destination, block) => block.uses.get(source)?.get(destination) ?? [];

/** Whether the record would have had a connection between them. It follows `RecordedUse.state` in usage.py. */
function isRecorded(source, destination) {
  const named = source.namesAllServers || destination.namespace === source.namespace;
  return Boolean(destination.ingressRecorded || (source.egressRecorded && named));
}

/** The filters of the "Show" menu. */
const SHOWN = {
  all: () => true,
  inside: (source, destination) => source.kind === "workload" && destination.kind === "workload",
  plain: (source, destination, block) => !block.mtls,
  audited: (source, destination, block) => block.audited,
  used: (source, destination, block) => usesOf(source, destination, block).length > 0,
  unused: (source, destination, block) => !SHOWN.used(source, destination, block) && isRecorded(source, destination),
};

function forEachPair(shown, visit) {
  for (const block of blocks) {
    for (const source of block.from) {
      for (const destination of block.to) {
        const real = source !== destination || source.replicated;
        if (real && shown(source, destination, block)) visit(source, destination, block);
      }
    }
  }
}

function getOrAdd(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

/** For each end, by the ports: the hubs that reach it ("in"), or are reached by it ("out"). */
function commonHubs(direction, some = blocks) {
  const peers = new Map();
  for (const block of some) {
    const [own, others] = direction === "in" ? [block.to, block.from] : [block.from, block.to];
    const inside = others.filter((end) => end.kind === "workload");
    for (const end of own) getOrAdd(getOrAdd(peers, end, () => new Map()), block.ports, () => []).push(inside);
  }
  const isMost = (number, all) => all.length > FEW && number >= all.length * COMMON_SHARE;
  const hubsOf = (end, lists) => {
    const others = new Set(lists.flat());
    const byGroup = Map.groupBy(others, (other) => other.group);
    if (isMost(others.size, workloads) || isMost(byGroup.size, namespaces)) return [clusterHub];
    const isWhole = (group, own) => own.length + (group === end.group && !others.has(end)) === group.members.length;
    const whole = [...byGroup].filter(([group, own]) => group.members.length >= MIN_HUB_SIZE && isWhole(group, own));
    return whole.map(([group]) => group.hub);
  };
  const byPorts = (end) => [...(peers.get(end) ?? [])].map(([ports, lists]) => [ports, hubsOf(end, lists)]);
  return new Map(ends.map((end) => [end, new Map(byPorts(end))]));
}

/** The hub that stands for `peer` among those that `end` has on these ports, if any. A collapsed group needs none. */
function hubFor(common, end, peer, ports) {
  const found = (peer.kind === "workload" && common.get(end).get(ports)) || [];
  return found.find((hub) => hub === clusterHub || (hub === peer.group.hub && peer.group.expanded));
}

const [commonIn, commonOut] = [commonHubs("in"), commonHubs("out")];
const usedPairs = blocks.flatMap(({ used = [], ports }) =>
  used.map(({ from, to }) => ({ from: [from], to: [to], ports })));
const [usedIn, usedOut] = [commonHubs("in", usedPairs), commonHubs("out", usedPairs)];

/** All the allowed pairs from the ends of one item to those of another. */
class Edge {
  parts = new Map(); // by block: its sources and destinations that are in this edge
  pairs = 0;
  hasUnused = false; // it allows a port that the record would have shown in use, and does not
  hasUnknown = false; // it has a pair whose use is not known

  constructor(from, to) {
    Object.assign(this, { from, to });
  }

  add(source, destination, block) {
    const part = getOrAdd(this.parts, block, () => ({ sources: new Set(), destinations: new Set(), uses: [] }));
    part.sources.add(source);
    part.destinations.add(destination);
    this.pairs += 1;
    const uses = usesOf(source, destination, block);
    part.uses.push(...uses);
    if (isRecorded(source, destination)) this.hasUnused ||= uses.length < block.portCount;
    else this.hasUnknown = part.hasUnknown = true;
  }

  /** A name for its "sources" or its "destinations": the end's if there is only one, and otherwise the item's. */
  nameOf(side) {
    const [first, second] = new Set([...this.parts.values()].flatMap((part) => [...part[side]]));
    return (second ? (side === "sources" ? this.from : this.to) : first).name;
  }

  get ports() {
    return [...new Set([...this.parts.keys()].map((block) => block.ports))];
  }

  get use() {
    if ([...this.parts.values()].some((part) => part.uses.length)) return this.hasUnused ? "partly-used" : "used";
    return this.hasUnknown ? "unknown" : "unused";
  }

  /** The classes that colour it by mTLS or by use, and dash it if audit would deny any of it. */
  get cssClass() {
    const own = [...this.parts.keys()];
    const proof = own.every((block) => block.mtls) ? "mtls" : own.some((block) => block.mtls) ? "mixed" : "plain";
    const colour = byId("colour").value === "use" ? this.use : proof;
    return own.some((block) => block.audited) ? `${colour} audited` : colour;
  }
}

/** The edges to draw. With an item in focus, only its own. They bypass the hubs, unless the focus is a hub. */
function edgesFor(shown, focus) {
  const edges = new Map();
  const focused = new Set(focus?.isHub ? [] : focus?.members);
  forEachPair(shown, (source, destination, block) => {
    let [from, to] = [itemOf(source), itemOf(destination)];
    const [into, outOf] = SHOWN.used(source, destination, block) ? [usedIn, usedOut] : [commonIn, commonOut];
    if (focused.size) {
      if (!focused.has(source) && !focused.has(destination)) return;
    } else {
      const fromHub = hubFor(into, destination, source, block.ports);
      const toHub = hubFor(outOf, source, destination, block.ports);
      if (fromHub && (fromHub === clusterHub || toHub !== clusterHub)) from = fromHub;
      else to = toHub ?? to;
      if (focus && from !== focus && to !== focus) return;
    }
    const outgoing = getOrAdd(edges, from, () => new Map());
    getOrAdd(outgoing, to, () => new Edge(from, to)).add(source, destination, block);
  });
  return [...edges.values()].flatMap((outgoing) => [...outgoing.values()]);
}

/** The names of some ends. A group whose ends are all among them gets one name. */
function namesOf(some) {
  const own = [...some];
  if (own.length > 1 && own.length === workloads.length && own.every((end) => end.kind === "workload")) {
    return ["every workload"];
  }
  return [...Map.groupBy(own, (end) => end.group)].flatMap(([group, members]) => {
    if (members.length === 1 || members.length < group.members.length) return members.map((end) => end.name);
    if (group.kind === "name") return group.name;
    return group.kind === "workload" ? `${group.name}/*` : group.name.toLowerCase();
  });
}
