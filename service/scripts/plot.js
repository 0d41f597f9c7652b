// Local error and drift along the graph. Worse is higher in both strips, so a fault is a spike above a step.

const PLOT_LEFT = 52, STRIP = 88;
const STRIPS = [
  {
    title: "Error / bound (above 1 is wrong)",
    top: 24,
    value: (node) => node.local?.ratio || (node.fault ? 0 : undefined),
    height: (ratio) => (Math.log10(ratio) + 3) / 5,
    ticks: [[0.001, "≤ 0.001"], [1, "1"], [100, "≥ 100"]],
  },
  {
    title: "Drift from the float64 run, where there is any",
    top: 140,
    value: (node) => (node.drift?.snr_db < IDENTICAL_DB ? node.drift.snr_db : undefined),
    height: (decibels) => 1 - decibels / 160,
    ticks: [[160, "160 dB"], [80, "80 dB"], [0, "0 dB"]],
  },
];

class Plot {
  frame = byId("plot");
  cursor = svg("path", { class: "cursor" });

  constructor(nodes, choose) {
    this.nodes = nodes;
    this.frame.onclick = (event) => {
      const { left, top } = this.frame.getBoundingClientRect();
      const distance = (point) => Math.hypot(point.x - event.clientX + left, point.y - event.clientY + top);
      if (this.points.length) choose(this.points.reduce((a, b) => (distance(b) < distance(a) ? b : a)).node);
    };
    this.frame.onkeydown = (event) => {
      const next = nodes[this.chosen.place + { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
      if (next && !event.altKey) choose(next);
    };
    addEventListener("resize", () => this.draw());
    this.draw();
  }

  x = (node) => PLOT_LEFT + ((node.place + 0.5) / this.nodes.length) * (this.width - PLOT_LEFT);

  show(node) {
    this.chosen = node;
    this.cursor.setAttribute("d", STRIPS.map((strip) => `M${this.x(node)},${strip.top}v${STRIP}`).join(""));
  }

  draw() {
    [this.width, this.points] = [this.frame.clientWidth - 6, []];
    this.frame.replaceChildren(
      this.cursor,
      ...STRIPS.flatMap((strip) => this.strip(strip)),
      svg("text", { x: PLOT_LEFT, y: 244 }, "node 1"),
      svg("text", { x: this.width, y: 244, "text-anchor": "end" }, `node ${this.nodes.length}`),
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
