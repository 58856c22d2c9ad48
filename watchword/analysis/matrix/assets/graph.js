// Draws the graph, at the places that layout.js gives.

// Sizes are in pixels.
const ARROW = 8;
const MAX_LABEL = 30; // characters
const MIN_SCALE = 0.7; // a graph shrinks this far to fit the window, and beyond that it scrolls
const CROWD = 80; // with more edges than this, all are drawn fainter
const MAX_EDGES = 500; // with more edges than this, only those of the name under the pointer are drawn

const ruler = document.createElement("canvas").getContext("2d");

/** What follows a group's name: its mesh modes and its size. */
function noteOf(group) {
  const modes = new Set(group.members.map((end) => end.mesh).filter((mesh) => mesh && mesh !== "disabled"));
  return [...modes, group.members.length].join(" · ");
}

function widthOf(item) {
  const measured = (text, font) => {
    ruler.font = `${font} system-ui, sans-serif`;
    return ruler.measureText(text).width;
  };
  if (item.group) return measured(shortened(item.label, MAX_LABEL), "13px") + 2 * GAP;
  const name = measured(shortened(item.name, MAX_LABEL), "600 13px");
  return item.isHub ? name + 2 * GAP : 24 + name + measured(noteOf(item), "11px") + 2 * GAP;
}

class Graph {
  #routes = new Map(); // by edge
  #rows = new Map(); // by item, in the order of the keys: its elements. Some items have several places
  #edges = [];
  #edgeElements = new Map();

  /** `on` has the listeners: focus(item), expand(group, expanded) and explain(edge). */
  constructor(on) {
    this.on = on;
  }

  draw(edges, focus) {
    const room = byId("graph").parentNode.clientWidth;
    const { boxes, cards, routes, width, height } = layOut(edges, widthOf, room);
    const scale = Math.max(MIN_SCALE, room / width);
    filled(byId("graph"), { viewBox: `0 0 ${width} ${height}`, width: width * scale, height: height * scale }, []);
    [this.#edges, this.#routes] = [edges, routes];

    const boxesOf = Map.groupBy(boxes, (box) => box.item);
    const items = [...hubs, ...groups.flatMap((group) => [group, ...group.members])].filter((item) => boxesOf.has(item));
    this.#rows = new Map(items.map((item) => [item, boxesOf.get(item).map((box) => this.#row(box))]));
    const linked = new Set(edges.flatMap(({ from, to }) => [from, to, from.group, to.group]));
    this.#mark("chosen", (item) => item === focus);
    this.#mark("dim", (item) => Boolean(focus) && item !== focus && !linked.has(item));
    (this.#rows.get(focus) ?? this.#rows.get(groups[0]))[0].tabIndex = 0;
    byId("cards").replaceChildren(...cards.map((card) => svg("rect", { class: "card", rx: 6, ...card })));
    byId("rows").replaceChildren(...[...this.#rows.values()].flat());
    this.#drawEdges(edges.length > MAX_EDGES ? [] : edges);
    byId("edges").setAttribute("class", edges.length > CROWD ? "crowded" : "");
  }

  moveTo(item) {
    this.#rows.get(item)?.[0].focus();
  }

  markFound(found) {
    const items = new Set(found.map((match) => (match.group ? itemOf(match) : match)));
    this.#mark("found", (item) => items.has(item));
  }

  markChosen(chosen) {
    for (const [edge, wire] of this.#edgeElements) wire.classList.toggle("chosen", edge === chosen);
  }

  /** Highlights the edges that pass a test, and fades the rest. With no test, it clears the highlight. */
  light(test) {
    if (this.#edges.length > MAX_EDGES) this.#drawEdges(test ? this.#edges.filter(test) : []);
    byId("edges").classList.toggle("pointing", Boolean(test));
    for (const [edge, wire] of this.#edgeElements) wire.classList.toggle("lit", Boolean(test?.(edge)));
  }

  #drawEdges(edges) {
    this.#edgeElements = new Map(edges.map((edge) => [edge, this.#edgeElement(edge)]));
    byId("edges").replaceChildren(...this.#edgeElements.values());
  }

  #mark(name, test) {
    for (const [item, rows] of this.#rows) for (const row of rows) row.classList.toggle(name, test(item));
  }

  #row({ item, x, y, width, framed }) {
    const isGroup = groups.includes(item);
    const indent = item.isHub ? width / 2 : framed ? GAP : 24;
    const touches = (edge) => [edge.from, edge.to].some((other) => other === item || other.group === item);
    return svg(
      "g",
      {
        class: `row ${item.isHub ? "hub" : isGroup ? "group" : "end"}${framed ? " framed" : ""}`,
        transform: `translate(${x} ${y})`,
        role: "button",
        tabindex: -1,
        "aria-label": item.name,
        ...(isGroup && { "aria-expanded": item.expanded }),
        click: () => this.on.focus(item),
        keydown: (event) => this.#press(event, item, isGroup ? item : item.group),
        pointerenter: () => this.light(touches),
        pointerleave: () => this.light(null),
      },
      svg("title", {}, item.name),
      svg("rect", { width, height: ROW, rx: item.isHub ? ROW / 2 : 6 }),
      isGroup ? this.#heading(item, width) : label(indent, item.label ?? item.name, MAX_LABEL),
    );
  }

  #heading(group, width) {
    const note = noteOf(group);
    const fold = (event) => {
      event.stopPropagation();
      this.on.expand(group, !group.expanded);
    };
    return [
      svg(
        "g",
        { class: "fold", click: fold },
        svg("rect", { width: 22, height: ROW, rx: 6 }),
        svg("path", { d: group.expanded ? "M7 10h10l-5 7z" : "M9 8v10l7 -5z" }),
      ),
      label(24, group.name, width < widthOf(group) ? 27 - Math.ceil(note.length * 0.7) : MAX_LABEL),
      svg("text", { class: "note", x: width - 9, y: ROW / 2 }, note),
    ];
  }

  #press(event, item, group) {
    const order = [...this.#rows.keys()];
    const action = {
      Enter: () => this.on.focus(item),
      " ": () => this.on.focus(item),
      ArrowUp: () => this.moveTo(order.at(order.indexOf(item) - 1)),
      ArrowDown: () => this.moveTo(order[(order.indexOf(item) + 1) % order.length]),
      ArrowRight: () => group && this.on.expand(group, true),
      ArrowLeft: () => group && this.on.expand(group, false),
    }[event.key];
    if (action) {
      event.preventDefault();
      action();
    }
  }

  #edgeElement(edge) {
    const [start, ...rest] = this.#routes.get(edge);
    const tip = rest.pop();
    const end = { x: tip.x + tip.facing * ARROW, y: tip.y };
    let d = `M${start.x} ${start.y}`;
    if (start.facing === tip.facing) {
      // An edge within one column is an arc. A longer one bulges further, so that the arcs nest instead of crossing.
      const rise = Math.abs(tip.y - start.y);
      const pull = 16 + (100 * rise) / (rise + 250);
      d += `C${start.x + pull} ${start.y} ${end.x + pull} ${end.y} ${end.x} ${end.y}`;
    } else {
      let last = start;
      for (const point of [...rest, end]) {
        const middle = (last.x + point.x) / 2;
        d += `C${middle} ${last.y} ${middle} ${point.y} ${point.x} ${point.y}`;
        last = point;
      }
    }
    return svg(
      "g",
      { class: `edge ${edge.cssClass}`, click: () => this.on.explain(edge) },
      svg("title", {}, `${edge.from.name} → ${edge.to.name}: ${edge.ports.join("; ")}`),
      svg("path", { class: "reach", d }),
      svg("path", { class: "wire", d }),
      svg("path", { class: "head", d: `M${tip.x} ${tip.y}L${end.x} ${tip.y - 4}v8z` }),
    );
  }
}

/** A long name is shortened in the middle, since names tend to differ at their ends. */
function shortened(text, maxLength) {
  const kept = Math.floor((maxLength - 1) / 2);
  return text.length > maxLength ? `${text.slice(0, kept)}…${text.slice(-kept)}` : text;
}

const label = (x, text, maxLength) => svg("text", { class: "name", x, y: ROW / 2 }, shortened(text, maxLength));
