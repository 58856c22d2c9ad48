// Keeps the reader's choices (the focus, the filter and the search), and redraws the graph and the panel on a change.

const MAX_EXPANDED = 30; // with more workloads than this, namespaces start collapsed

let focus = null;
let edges = [];

const on = {
  focus(item) {
    focus = item === focus && !byId("search").value ? null : item;
    if (focus?.group) focus.group.expanded = true;
    byId("search").value = "";
    redraw();
    graph.moveTo(item);
  },
  expand(group, expanded) {
    expandAll([group], expanded);
    graph.moveTo(group);
  },
  explain(edge) {
    showEdge(edge, () => {
      redraw();
      byId("panel").focus();
    });
    graph.light((other) => other === edge);
    graph.markChosen(edge);
    byId("panel").focus();
  },
  light: (test) => graph.light(test),
};

const graph = new Graph(on);

function redraw() {
  document.body.dataset.colour = byId("colour").value;
  edges = edgesFor(SHOWN[byId("show").value], focus);
  graph.draw(edges, focus);
  if (focus) showItem(focus, edges, on);
  else showHelp(edges);
}

function expandAll(some, expanded) {
  for (const group of some) group.expanded = expanded;
  if (focus?.group) focus = itemOf(focus);
  redraw();
}

function reset() {
  focus = null;
  byId("search").value = "";
  redraw();
}

function search() {
  const wanted = byId("search").value.trim().toLowerCase();
  if (!wanted) return redraw();
  const found = [...groups, ...ends].filter((item) => item.name.toLowerCase().includes(wanted));
  graph.markFound(found);
  showFound(found, on);
}

function summarize() {
  let [all, withMtls, audited, used, unused] = [0, 0, 0, 0, 0];
  forEachPair(SHOWN.all, (source, destination, block) => {
    all += 1;
    withMtls += block.mtls;
    audited += block.audited;
    used += SHOWN.used(source, destination, block);
    unused += SHOWN.unused(source, destination, block);
  });
  const facts = [
    counted(workloads.length, "workload"),
    `${counted(all, "pair")} can connect`,
    `${withMtls.toLocaleString("en")} with mTLS`,
    audited && `${audited.toLocaleString("en")} with audit findings`,
    hasUse && `${used.toLocaleString("en")} used`,
    unused && `${unused.toLocaleString("en")} not seen`,
    ...notes,
  ];
  byId("summary").textContent = facts.filter(Boolean).join(" · ");
}

byId("search").addEventListener("input", search);
byId("search").addEventListener("keydown", ({ key, target }) => {
  if (key === "Enter" && target.value) byId("panel").querySelector(".entry")?.click();
});
byId("expand").addEventListener("click", () => expandAll(groups, true));
byId("collapse").addEventListener("click", () => expandAll(groups, false));
byId("show").addEventListener("change", redraw);
byId("colour").addEventListener("change", redraw);
byId("graph").parentNode.addEventListener("click", ({ target }) => target.matches("main, #graph") && reset());
addEventListener("resize", () => graph.draw(edges, focus));
addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    const left = focus;
    reset();
    graph.moveTo(left);
  } else if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").focus();
  }
});

if (hasUse) byId("colour").value = "use";
for (const root of [document, byId("help").content]) {
  for (const element of root.querySelectorAll(".needs-use")) element.hidden = !hasUse;
}
summarize();
expandAll(namespaces, workloads.length <= MAX_EXPANDED);
