// Error and distance along the graph. Worse is higher in every strip, so a fault is a spike above a step.

const PLOT_LEFT = 56, STRIP = 88, STRIP_GAP = 28;

// A scale that fits the figures, since a quantised model's lie within a few tens of dB.
function distanceStrip(title, nodes, figureOf) {
  const value = (node) => (figureOf(node)?.snr_db < IDENTICAL_DB ? figureOf(node).snr_db : undefined);
  const figures = nodes.map(value).filter((decibel) => decibel !== undefined);
  const best = clamp(20 * Math.ceil(figures.reduce((a, b) => Math.max(a, b), 0) / 20), 20, 160);
  const ticks = [best, best / 2, 0].map((tick) => [tick, `${tick} dB`]);
  return figures.length ? [{ title, value, height: (decibel) => 1 - decibel / best, ticks }] : [];
}

const stripsFor = (nodes) => [
  ...distanceStrip("Agreement with the original so far, as written", nodes, (node) => node.against),
  ...distanceStrip("Each lossy region's own agreement", nodes, (node) => (node.loss?.is_main ? node.loss : null)),
  {
    title: "Error / bound, as written (above 1 is wrong)",
    value: (node) => node.local?.ratio || (node.fault ? 0 : undefined),
    height: (ratio) => (Math.log10(ratio) + 3) / 5,
    ticks: [[0.001, "≤ 0.001"], [1, "1"], [100, "≥ 100"]],
  },
  {
    title: "Drift from float64, as written, where there is any",
    value: (node) => (node.drift?.snr_db < IDENTICAL_DB ? node.drift.snr_db : undefined),
    height: (decibel) => 1 - decibel / 160,
    ticks: [[160, "160 dB"], [80, "80 dB"], [0, "0 dB"]],
  },
].map((strip, place) => ({ ...strip, top: 24 + place * (STRIP + STRIP_GAP) }));

class Plot {
  frame = byId("plot");
  cursor = svg("path", { class: "cursor" });

  constructor(nodes, choose) {
    [this.nodes, this.strips] = [nodes, stripsFor(nodes)];
    this.foot = this.strips.at(-1).top + STRIP + 16;
    this.frame.style.height = `${this.foot + 6}px`;
    this.frame.onclick = (event) => {
      const { left, top } = this.frame.getBoundingClientRect();
      const distance = (point) => Math.hypot(point.x - event.clientX + left, point.y - event.clientY + top);
      if (this.points.length) choose(this.points.reduce((a, b) => (distance(b) < distance(a) ? b : a)).node);
    };
    this.frame.onkeydown = (event) => {
      const next = nodes[this.chosen?.place + { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
      if (next && !event.altKey) choose(next);
    };
    addEventListener("resize", () => this.draw());
    this.draw();
  }

  x = (node) => PLOT_LEFT + ((node.place + 0.5) / this.nodes.length) * (this.width - PLOT_LEFT);

  show(node) {
    this.chosen = node;
    this.cursor.setAttribute("d", !node ? "" : this.strips.map((strip) => `M${this.x(node)},${strip.top}v${STRIP}`).join(""));
  }

  draw() {
    [this.width, this.points] = [this.frame.clientWidth - 6, []];
    this.frame.replaceChildren(
      this.cursor,
      ...this.strips.flatMap((strip) => this.strip(strip)),
      svg("text", { x: PLOT_LEFT, y: this.foot }, "node 1"),
      svg("text", { x: this.width, y: this.foot, "text-anchor": "end" }, `node ${this.nodes.length}`),
    );
    if (this.chosen) this.show(this.chosen);
  }

  strip({ title, top, value, height, ticks }) {
    const y = (number) => top + STRIP * (1 - clamp(height(number), 0, 1));
    const points = this.nodes
      .filter((node) => value(node) !== undefined)
      .map((node) => ({ node, x: this.x(node), y: y(value(node)) }));
    this.points = this.points.concat(points);
    const path = (fault, shape) => points.filter((p) => !!p.node.fault === fault).map((p) => `M${p.x},${p.y}${shape}`).join("");
    return [
      svg("text", { x: PLOT_LEFT, y: top - 8 }, title),
      ...ticks.flatMap(([number, words]) => [
        svg("path", { class: number === 1 ? "limit" : "grid", d: `M${PLOT_LEFT},${y(number)}H${this.width}` }),
        svg("text", { x: PLOT_LEFT - 6, y: y(number) + 4, "text-anchor": "end" }, words),
      ]),
      svg("path", { class: "dots", d: path(false, "h0"), "stroke-width": this.nodes.length > 300 ? 3 : 6 }),
      svg("path", { class: "cross", d: path(true, "m-4,-4l8,8m0,-8l-8,8") }),
    ];
  }
}
