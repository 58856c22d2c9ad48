// Works out where the names and the arrows go. It draws nothing.
//
// The library dagre lays out whatever has an arrow, from left to right along the calls, and keeps each expanded group
// together. The rest is listed below that, in columns. So after a filter, the graph holds only what is left.
//
// The hubs and the groups that are not namespaces, such as Outside, get one place as clients and another as servers.
// With a single place, each would close a cycle through the whole graph.

// Sizes are in pixels.
const ROW = 26;
const GAP = 10;
const MARGIN = 20;
const LISTED_WIDTH = 236;
const SPACING = { nodesep: 14, edgesep: 8, marginx: MARGIN, marginy: MARGIN };
const [MIN_COLUMN_GAP, MAX_COLUMN_GAP] = [44, 200];
const MAX_SPREAD = 5; // between the arrows that meet one side of a name
// dagre takes seconds beyond this number. Everything is then listed, and the arrows go straight.
const MAX_ROUTED_EDGES = 250;

/**
 * Returns `boxes` (an item's x, y and width), `cards` (a group's outline), `routes` (each edge's points), and the
 * `width` and `height` of it all. `widthOf` measures an item, and `room` is the width that the list may fill.
 */
function layOut(edges, widthOf, room) {
  const routed = edges.length <= MAX_ROUTED_EDGES;
  const drawing = routed && edges.length ? alongCalls(edges, widthOf) : emptyDrawing();
  const placed = new Set(drawing.boxes.map((box) => box.item));
  const inUse = new Set(routed ? [] : edges.flatMap(({ from, to }) => [from, to]));
  listTheRest(drawing, placed, hubs.filter((hub) => inUse.has(hub)), Math.max(room, drawing.width));
  if (!routed) {
    const boxOf = new Map(drawing.boxes.map((box) => [box.item, box]));
    for (const edge of edges) drawing.routes.set(edge, straight(boxOf.get(edge.from), boxOf.get(edge.to)));
  }
  return drawing;
}

const emptyDrawing = () => ({ boxes: [], cards: [], routes: new Map(), width: 0, height: 0 });

/** A heavier edge is kept shorter and straighter, and is the last to be drawn backwards in a cycle. */
function weightOf(edge) {
  if (edge.from.isHub || edge.to.isHub) return 1;
  return edge.use === "unused" ? 2 : 4;
}

function alongCalls(edges, widthOf) {
  const graph = new dagre.graphlib.Graph({ compound: true });
  const ids = new Map(); // dagre keys plain objects by these, so they are never names from the cluster
  const nodeOf = (item, role) => {
    const side = (item.group ?? item).kind === "workload" ? "" : role;
    const id = `${side}${getOrAdd(ids, item, () => `n${ids.size}`)}`;
    if (!graph.hasNode(id)) {
      graph.setNode(id, { item, width: widthOf(item), height: ROW });
      if (item.group) graph.setParent(id, nodeOf(item.group, role));
    }
    return id;
  };
  const nodesOf = new Map(edges.map((edge) => [edge, [nodeOf(edge.from, "client"), nodeOf(edge.to, "server")]]));
  for (const [edge, [from, to]] of nodesOf) if (from !== to) graph.setEdge(from, to, { weight: weightOf(edge) });
  // An expanded group must be as wide as its heading. One with an arrow inside has two columns, which is enough.
  const inner = graph.edges().filter(({ v, w }) => graph.parent(v) === graph.parent(w));
  const wide = new Set(inner.map(({ v }) => graph.parent(v)));
  for (const id of graph.nodes().filter((each) => graph.parent(each) && !wide.has(graph.parent(each)))) {
    graph.node(id).width = Math.max(graph.node(id).width, widthOf(graph.node(graph.parent(id)).item) - 2 * GAP);
  }
  // The more arrows fan out from one name, the more room they need between the columns.
  const fan = Math.max(...graph.nodes().flatMap((id) => [graph.inEdges(id).length, graph.outEdges(id).length]));
  const ranksep = Math.min(MAX_COLUMN_GAP, Math.max(MIN_COLUMN_GAP, 8 * fan));
  graph.setGraph({ rankdir: "LR", acyclicer: "greedy", ranksep, ...SPACING });
  dagre.layout(graph);

  const nodes = graph.nodes().map((id) => graph.node(id));
  const [outlines, leaves] = [nodes.filter(({ item }) => item.expanded), nodes.filter(({ item }) => !item.expanded)];
  // dagre leaves no room for a group's heading, so whatever is below a group's top edge moves down by one row.
  const tops = [...new Set(outlines.map(({ y, height }) => Math.round(y - height / 2)))];
  const lowered = (y) => y + ROW * tops.filter((top) => top + 1 < y).length;
  const columns = new Map(); // by the x of its middle: its width
  for (const { x, width } of leaves) columns.set(x, Math.max(width, columns.get(x) ?? 0));

  const drawing = emptyDrawing();
  const boxOf = new Map();
  for (const leaf of leaves) {
    const width = columns.get(leaf.x);
    boxOf.set(leaf, { item: leaf.item, x: leaf.x - width / 2, y: lowered(leaf.y) - ROW / 2, width, framed: true });
  }
  for (const id of graph.nodes().filter((each) => graph.node(each).item.expanded)) {
    const outline = graph.node(id);
    const members = graph.children(id).map((child) => boxOf.get(graph.node(child)));
    const x = Math.min(...members.map((box) => box.x)) - GAP;
    const width = Math.max(...members.map((box) => box.x + box.width)) + GAP - x;
    // dagre's outline can be far taller than its members need.
    const ys = members.map((box) => box.y);
    const y = Math.max(lowered(outline.y - outline.height / 2), Math.min(...ys) - ROW - 2 * GAP);
    const bottom = Math.min(lowered(outline.y + outline.height / 2), Math.max(...ys) + ROW + 2 * GAP);
    drawing.cards.push({ x, y, width, height: bottom - y });
    drawing.boxes.push({ item: outline.item, x, y, width: Math.min(width, widthOf(outline.item)) });
  }
  drawing.boxes.push(...boxOf.values());

  const meetings = new Map(); // by box and side: the ends of the routes there, each with the point before it
  for (const [edge, [from, to]] of nodesOf) {
    const [start, end] = [from, to].map((id) => boxOf.get(graph.node(id)));
    const route = straight(start, end);
    if (from !== to) {
      // dagre keeps a lane free for the edge in each column that it passes, and the route runs the length of that.
      const lanes = graph.edge(from, to).points.slice(1, -1).filter(({ x }) => columns.has(x));
      const sides = start.x < end.x ? [-0.5, 0.5] : [0.5, -0.5];
      const endsOf = ({ x, y }) => sides.map((side) => ({ x: x + side * columns.get(x), y: lowered(y) }));
      route.splice(1, 0, ...lanes.flatMap(endsOf));
      for (const [box, point, next] of [[start, route[0], route[1]], [end, route.at(-1), route.at(-2)]]) {
        getOrAdd(getOrAdd(meetings, box, () => new Map()), point.x, () => []).push({ point, toward: next.y });
      }
    }
    drawing.routes.set(edge, route);
  }
  for (const sides of meetings.values()) sides.forEach(spread);
  return Object.assign(drawing, { width: graph.graph().width + GAP, height: lowered(graph.graph().height) });
}

/** Gives the routes that meet one side of a box a point each, in the order in which they arrive. */
function spread(meeting) {
  const step = Math.min(MAX_SPREAD, (ROW - 8) / meeting.length);
  meeting.sort((one, other) => one.toward - other.toward);
  meeting.forEach(({ point }, index) => (point.y += (index - (meeting.length - 1) / 2) * step));
}

/** The two ends of a route. `facing` is 1 on a box's right side, and -1 on its left. */
function straight(start, end) {
  const side = ({ x, y, width }, facing, offset = 0) =>
    ({ x: facing > 0 ? x + width : x, y: y + ROW / 2 + offset, facing });
  if (start.x === end.x) return [side(start, 1, -7), side(end, 1, 7)];
  const forward = start.x < end.x ? 1 : -1;
  return [side(start, forward), side(end, -forward)];
}

/** Adds a card for each group that has items with no place yet, to whichever column is shortest. */
function listTheRest(drawing, placed, usedHubs, room) {
  const count = Math.max(1, Math.floor((room - 2 * MARGIN + 3 * GAP) / (LISTED_WIDTH + 3 * GAP)));
  const bottoms = new Array(count).fill(drawing.height + MARGIN);
  const pitch = count > 1 ? (room - 2 * MARGIN - LISTED_WIDTH) / (count - 1) : 0;
  for (const group of [...usedHubs, ...groups]) {
    const members = group.expanded ? group.members.filter((end) => !placed.has(end)) : [];
    if (placed.has(group) && !members.length) continue;
    const column = bottoms.indexOf(Math.min(...bottoms));
    const [x, y, height] = [MARGIN + column * pitch, bottoms[column], ROW * (1 + members.length)];
    drawing.cards.push({ x, y, width: LISTED_WIDTH, height });
    drawing.boxes.push(...[group, ...members].map((item, row) => ({ item, x, y: y + row * ROW, width: LISTED_WIDTH })));
    bottoms[column] += height + GAP;
  }
  Object.assign(drawing, { width: room, height: Math.max(...bottoms) });
}
