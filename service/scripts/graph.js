// The graph: one scope, laid out by dagre, to move and zoom.

const BOX_HEIGHT = 38, LETTER = 7.2, LABEL_LETTERS = 30;
const MARKS = { unchecked: "? ", ambiguous: "≈ ", random: "≈ " };
// `value` is higher for a worse node, and `heat` runs from 0 to 1.
const MEASURES = {
  local: {
    value: (node) => node.local?.ratio ?? -Infinity,
    heat: (value) => Math.max(value, 0) ** 2,
    // A small figure would say that a node is right which is only right by itself.
    words: (node) => node.local && (node.status === "wrong" || !node.fault) && figure(node.local.ratio),
    ends: "error / bound, 0 to 1",
  },
  drift: {
    value: (node) => -(node.drift?.snr_db ?? Infinity),
    heat: (value) => 1 + (value + 20) / 120,
    words: (node) => node.drift && agreement(node.drift),
    ends: "drift from float64, 140 to 20 dB",
  },
  against: {
    value: (node) => -(node.against?.snr_db ?? Infinity),
    heat: (value) => 1 + value / 70,
    words: (node) => node.against && agreement(node.against),
    ends: "agreement with the original so far, 70 to 0 dB",
  },
  loss: {
    value: (node) => -(node.loss?.snr_db ?? Infinity),
    heat: (value) => 1 + (value + 15) / 45,
    words: (node) => node.loss && decibels(node.loss.snr_db),
    ends: "each region's own agreement with the original, 60 to 15 dB",
  },
};

const shortened = (text) => (text.length > LABEL_LETTERS ? `…${text.slice(1 - LABEL_LETTERS)}` : text);
const worstOf = (nodes, measure) => nodes.reduce((a, b) => (measure.value(b) > measure.value(a) ? b : a));

function captionOf(item, measure) {
  const nodes = item.nodes ?? [item];
  const worst = worstOf(nodes, measure);
  const fault = nodes.some((node) => node.fault);
  const mark = fault ? "✕ " : (Object.entries(MARKS).find(([status]) => nodes.some((node) => node.status === status))?.[1] ?? "");
  const subject = item.nodes ? `${nodes.length} nodes` : shortened(item.localName);
  return {
    fault,
    heat: clamp(measure.heat(measure.value(worst)), 0, 1),
    title: mark + (item.nodes ? `${shortened(item.label)} ▸` : shortened(item.op)),
    detail: [subject, measure.words(worst)].filter(Boolean).join(" · "),
  };
}

function curve(points) {
  const bends = points.slice(1, -1).map((point, index) => {
    const next = points[index + 2];
    return `Q${point.x},${point.y} ${(point.x + next.x) / 2},${(point.y + next.y) / 2}`;
  });
  return `M${points[0].x},${points[0].y}${bends.join("")}L${points.at(-1).x},${points.at(-1).y}`;
}

class GraphView {
  frame = byId("graph");
  canvas = svg("g");
  view = { x: 0, y: 0, zoom: 1 }; // The point of the drawing at the frame's centre.

  constructor(nodes, choose) {
    this.choose = choose;
    // A constant is a weight, and would only crowd the drawing.
    const drawn = nodes.filter((node) => node.op !== "Constant" || node.fault || !node.readers.length);
    this.root = scopeTree("model", drawn);
    const head = { id: "arrow", viewBox: "0 0 6 6", refX: 6, refY: 3, markerWidth: 6, markerHeight: 6, orient: "auto" };
    this.frame.append(svg("marker", head, svg("path", { d: "M0,0L6,3L0,6z" })), this.canvas);
    this.listen();
  }

  listen() {
    const moveBy = (x, y) => this.look({ x: this.view.x + x / this.view.zoom, y: this.view.y + y / this.view.zoom });
    const zoomBy = (factor) => this.look({ zoom: clamp(this.view.zoom * factor, 0.02, 3) });
    const keys = {
      ArrowLeft: () => moveBy(-80, 0), ArrowRight: () => moveBy(80, 0), ArrowUp: () => moveBy(0, -80), ArrowDown: () => moveBy(0, 80),
      "+": () => zoomBy(1.4), "=": () => zoomBy(1.4), "-": () => zoomBy(1 / 1.4),
      Escape: () => this.scope.parent && this.enter(this.scope.parent),
    };
    filled(this.frame, {
      keydown: (event) => {
        if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
        event.preventDefault();
        keys[event.key]();
      },
      pointerdown: () => (this.dragged = 0),
      pointermove: (event) => {
        if (!event.buttons) return;
        // Once the frame has the pointer, letting go of it is no click on a box.
        if ((this.dragged += Math.hypot(event.movementX, event.movementY)) > 4) this.frame.setPointerCapture(event.pointerId);
        moveBy(-event.movementX, -event.movementY);
      },
      wheel: (event) => {
        if (!event.ctrlKey && !event.metaKey) return; // A plain wheel scrolls the page. A pinch comes with Ctrl.
        event.preventDefault();
        zoomBy(Math.exp(-clamp(event.deltaY, -25, 25) / 100));
      },
    }, []);
    byId("zoom-in").onclick = keys["+"];
    byId("zoom-out").onclick = keys["-"];
    byId("zoom-fit").onclick = () => this.fit(0);
    byId("measure").onchange = () => this.draw(this.scope);
    addEventListener("resize", () => this.look({}));
  }

  look(change) {
    const { x, y, zoom } = Object.assign(this.view, change);
    const [left, top] = [this.frame.clientWidth / 2 - x * zoom, this.frame.clientHeight / 2 - y * zoom];
    this.canvas.setAttribute("transform", `translate(${left},${top}) scale(${zoom})`);
  }

  // The whole drawing, or its top if the whole would need less than this zoom.
  fit(least) {
    const { x, y, width, height } = this.canvas.getBBox();
    const [across, down] = [this.frame.clientWidth - 24, this.frame.clientHeight - 24];
    const zoom = clamp(Math.min(across / width, down / height), least, 1);
    const [top] = [...this.boxes.values()].sort((a, b) => a.y - b.y);
    this.look({ x: width * zoom > across + 1 ? top.x : x + width / 2, y: y + Math.min(height, down / zoom) / 2, zoom });
  }

  centre(item) {
    const { x, y } = this.boxes.get(item);
    this.look({ x, y });
  }

  // Opens a scope, centred on the way back, else on a fault.
  enter(scope) {
    const back = this.scope ? lineage(this.scope) : [];
    this.draw(scope);
    this.fit(0.7);
    const target = scope.children.find((child) => back.includes(child)) ?? scope.children.find((child) => this.boxes.get(child).fault);
    if (target && this.view.zoom === 0.7) this.centre(target);
    if (back.length) this.frame.focus({ preventScroll: true });
  }

  show(node) {
    this.chosen = node;
    const shown = node.parent ? node : node.readers[0]; // A constant is not drawn.
    if (shown.parent !== this.scope) {
      this.draw(shown.parent);
      this.look({ zoom: 1 });
    }
    this.markChosen();
    this.centre(shown);
  }

  markChosen() {
    const holders = this.chosen ? lineage(this.chosen) : [];
    for (const [item, box] of this.boxes) markCurrent(box.element, holders.includes(item));
  }

  draw(scope) {
    const measure = MEASURES[byId("measure").value];
    const scene = sceneOf((this.scope = scope));
    this.boxes = new Map([...scene.keys()].map((item, index) => {
      const caption = captionOf(item, measure);
      // The room for a figure is fixed, so that changing the colouring moves nothing.
      const letters = Math.max(caption.title.length + 2, caption.detail.split(" · ")[0].length + 9);
      return [item, { v: String(index), width: letters * LETTER + 12, height: BOX_HEIGHT, ...caption }];
    }));
    const edges = [...scene].flatMap(([from, targets]) => [...targets].map((to) => (
      { v: this.boxes.get(from).v, w: this.boxes.get(to).v, minlen: 1, weight: 1, width: 0, height: 0, labeloffset: 10, labelpos: "r" }
    )));
    layout([...this.boxes.values()], edges, { nodesep: 20, ranksep: 22 }, {});
    this.canvas.replaceChildren(
      ...edges.map((edge) => svg("path", { class: "edge", d: curve(edge.points), "marker-end": "url(#arrow)" })),
      ...[...this.boxes].map(([item, box]) => (box.element = this.boxElement(item, box))),
    );
    byId("ramp-ends").textContent = measure.ends;
    byId("scopes").replaceChildren(...lineage(scope).map((each) => html("button", { click: () => this.enter(each) }, each.label)));
    markCurrent(byId("scopes").lastChild, true);
    this.markChosen();
  }

  boxElement(item, { x, y, width, height, fault, heat, title, detail }) {
    const open = () => (item.nodes ? this.enter(item) : this.choose(item));
    const outline = (margin) => ({ x: -width / 2 - margin, y: -height / 2 - margin, width: width + 2 * margin, height: height + 2 * margin });
    const attributes = {
      class: `box${fault ? " fault" : ""}${item.parent === this.scope ? "" : " outside"}`,
      transform: `translate(${x},${y})`,
      style: `--heat: ${Math.round(100 * heat)}%`,
      tabindex: 0,
      role: "button",
      click: open,
      keydown: (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), open()),
      keyup: (event) => event.key === "Tab" && this.centre(item),
    };
    return svg("g", attributes,
      svg("title", {}, `${title}, ${item.name ?? detail}`),
      svg("rect", { class: "ring", ...outline(4), rx: 8 }),
      svg("rect", { ...outline(0), rx: item.nodes ? 0 : 5, "stroke-width": item.nodes ? 2 : 1 }),
      svg("text", { class: "title", y: -3 }, title),
      svg("text", { y: 12 }, detail),
    );
  }
}
