// The report page. The address names the chosen node, and the graph, the plot, the table and the panel follow it.

function wire({ nodes, tensors }) {
  const producers = new Map(nodes.flatMap((node) => node.writes.map((number) => [tensors[number][0], node])));
  nodes.forEach((node, place) => Object.assign(node, { place, readers: [] }));
  for (const node of nodes) {
    node.sources = node.reads.map((number) => producers.get(tensors[number][0])).filter(Boolean);
    for (const source of node.sources) source.readers.push(node);
  }
}

function nameInAddress() {
  try {
    return location.hash.startsWith("#node:") ? decodeURIComponent(location.hash.slice("#node:".length)) : null;
  } catch {
    return location.hash.slice("#node:".length); // A link that was cut short in the middle of a character.
  }
}

function explore(data) {
  const { nodes } = data;
  const byName = new Map(nodes.map((node) => [node.name, node]));
  const addressed = () => byName.get(nameInAddress());
  const choose = (node) => {
    history.replaceState(null, "", location.href.split("#")[0] + linkTo(node));
    show(node);
  };
  wire(data);
  const [graph, plot] = [new GraphView(nodes, choose), new Plot(nodes, choose)];

  function show(node, inGraph = true) {
    if (inGraph) graph.show(node);
    plot.show(node);
    showPanel(node, data);
    const table = tables["node-table"];
    table.mark(table.rows.find((row) => Number(row.firstChild.textContent) === node.place + 1));
  }

  function showNone(name) {
    graph.chosen = null;
    graph.markChosen();
    plot.show(null);
    tables["node-table"].mark(null);
    showUnknown(name);
  }

  function follow() {
    if (nameInAddress() === null) return;
    if (addressed()) show(addressed());
    else showNone(nameInAddress());
    byId("panel").focus({ preventScroll: true });
    byId("panel-head").scrollIntoView({ block: "nearest" });
  }

  addEventListener("hashchange", follow);
  document.addEventListener("click", (event) => {
    const target = event.target.closest("a")?.getAttribute("href");
    if (!target?.startsWith("#") || event.ctrlKey || event.metaKey || event.shiftKey) return;
    if (target === location.hash) follow();
    if (location.protocol !== "about:") return;
    event.preventDefault(); // In a notebook's frame, such a link would load the notebook.
    location.hash = target;
  });
  const first = addressed() ?? nodes[data.culprit];
  // With nobody to blame, the graph opens at its top, and the panel on the node that comes nearest to its bound.
  if (!first) graph.enter(graph.root);
  show(first ?? worstOf(nodes, MEASURES.local), !!first);
  follow();
}

const data = JSON.parse(byId("data").textContent);
if (data.names.length) offerNames(data.names);
if (data.nodes.length) explore(data);
else byId("views").hidden = byId("panel").hidden = true;
