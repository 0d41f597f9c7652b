// The nodes as a tree of name scopes. The graph shows one scope at a time, so no layout is ever large.

const FLAT_NODES = 60; // A scope of up to this many nodes is drawn whole.
const FOLDED_NODES = 5; // A scope of fewer is not worth a box of its own.
const MOST_BOXES = 200, RUN = 100; // What a scope has more of is cut into runs, in graph order.

function scopeOf(label, nodes, children) {
  const scope = { label, nodes, children };
  for (const child of children) child.parent = scope;
  return scope;
}

function inRuns(children) {
  if (children.length <= MOST_BOXES) return children;
  const runs = [];
  for (let start = 0; start < children.length; start += RUN) {
    const run = children.slice(start, start + RUN);
    const nodes = run.flatMap((child) => child.nodes ?? [child]);
    runs.push(scopeOf(`#${nodes[0].place + 1} to #${nodes.at(-1).place + 1}`, nodes, run));
  }
  return inRuns(runs);
}

// The module that it was exported from, if that is known, and else the scopes in its name. "layers.0" is one scope.
function partsOf({ name, module }) {
  const parts = name.split("/").filter(Boolean);
  return module ? [...module.split(/(?<=\b\d+)\.|\.(?!\d)/), parts.at(-1) ?? name] : parts;
}

function scopeTree(label, nodes, depth = 0) {
  for (const node of nodes) {
    node.parts ??= partsOf(node);
    node.localName = node.parts.slice(depth).join("/");
  }
  if (nodes.length <= FLAT_NODES) return scopeOf(label, nodes, nodes);
  const groups = Map.groupBy(nodes, (node) => (depth < node.parts.length - 1 ? node.parts[depth] : node));
  if (groups.size === 1) return scopeTree(depth ? `${label}/${nodes[0].parts[depth]}` : label, nodes, depth + 1);
  const children = [...groups].flatMap(([name, members]) =>
    members.length < FOLDED_NODES ? members : [scopeTree(name, members, depth + 1)],
  );
  const [named, loose] = [children.filter((child) => child.nodes), children.filter((child) => !child.nodes)];
  return scopeOf(label, nodes, children.length > MOST_BOXES ? [...inRuns(named), ...inRuns(loose)] : children);
}

const lineage = (item) => (item.parent ? [...lineage(item.parent), item] : [item]);

// The boxes of a scope and the edges between them. A neighbour outside is the largest scope that does not hold this one.
function sceneOf(scope) {
  const around = new Set(lineage(scope));
  const boxOf = (node) => (around.has(node.parent) ? node : boxOf(node.parent));
  const edges = new Map(scope.children.map((child) => [child, new Set()]));
  const join = (from, to) => {
    for (const box of [from, to]) if (!edges.has(box)) edges.set(box, new Set());
    if (from !== to) edges.get(from).add(to);
  };
  for (const node of scope.nodes) {
    for (const source of node.sources) if (source.parent) join(boxOf(source), boxOf(node));
    for (const reader of node.readers) if (reader.parent) join(boxOf(node), boxOf(reader));
  }
  return edges;
}
