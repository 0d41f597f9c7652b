// The chosen node's panel. Its heat maps, worst elements and histogram are the server's, and are only shown here.

const linkTo = (node) => `#node:${encodeURIComponent(node.name)}`;
const nodeLink = (node, text) => html("a", { href: linkTo(node), class: "name" }, text);
const paragraph = (...children) => html("p", {}, ...children);

function pairs(title, rows) {
  const lines = rows.map(([key, value]) => html("div", {}, html("dt", {}, key), html("dd", {}, value)));
  return rows.length ? [html("h4", {}, title), html("dl", { class: "pairs" }, lines)] : [];
}

function boundInWords({ local, status }) {
  if (!local || status === "random") return null;
  if (status === "wrong") return local.ratio < INFINITE && paragraph(`That is ${figure(local.ratio)} times its bound.`);
  if (!local.max_abs) return status === "ok" && paragraph("By itself and as written, it gives exactly the recomputed values.");
  const where = local.at.length ? `, at [${local.at.join(", ")}],` : "";
  return paragraph(`By itself and as written, its worst error${where} is ${figure(local.ratio)} times its bound. The largest is ${figure(local.max_abs)}.`);
}

function agreements({ against, loss, drift }) {
  return [
    against && ["With the original, so far", agreement(against)],
    loss && ["Of its region alone, with the original's", decibels(loss.snr_db)],
    loss?.gain_db != null && ["Gain if that region is restored", `${loss.gain_db.toFixed(2)} dB`],
    ["With this model in float64, as written", agreement(drift)],
  ].filter(Boolean);
}

function showUnknown(name) {
  const words = paragraph("This report has no node ", html("span", { class: "name" }, name), ". The link may be to another version of the model.");
  byId("panel-head").replaceChildren(html("div", {}, html("h3", {}, "No such node"), words));
  byId("panel-foot").replaceChildren();
  for (const profile of document.querySelectorAll(".profile")) profile.hidden = true;
}

function reproduction(node) {
  const bundle = byId("bundle");
  const section = (...children) => html("section", { id: "reproduction" }, html("h4", {}, "Reproduction"), ...children);
  if (node.folder) {
    return section(
      paragraph(html("a", { href: bundle.href }, "bundle.zip"), " has a small model and a script that show it."),
      html("pre", {}, `unzip bundle.zip\npython ${node.folder}/reproduce.py`),
    );
  }
  return node.reproducible && section(paragraph("None comes with this page. ", html("code", {}, "nodewise check --bundle DIR"), " writes one where it can."));
}

function showPanel(node, { findings, tensors, names }) {
  // A kernel finding and an ambiguous one only repeat the node's reason, and a ranking of losses its figures.
  const named = findings.filter((finding) => finding.nodes.includes(node.name) && !["kernel", "ambiguous", "quantization"].includes(finding.kind));
  const status = node.status === "ok" && node.fault ? "ok by itself" : node.status;
  const neighbour = (others, side, number) => others.find((other) => other[side].some((n) => tensors[n][0] === tensors[number][0]));
  const tensorRow = (number, other) => {
    const [name, type] = tensors[number];
    return [other ? nodeLink(other, name) : html("span", { class: "name" }, name), type];
  };
  const written = node.writes.map((number) => tensors[number][0]);
  const originals = names.filter((name) => written.includes(name.target));
  byId("panel-head").replaceChildren(html("div", {},
    html("h3", {}, nodeLink(node, node.name)),
    paragraph(`${node.op} · `, html("span", { class: `badge ${node.status}` }, status)),
    node.source && paragraph("From ", html("code", {}, node.source)),
    node.reason && paragraph(node.reason),
    named.map((finding) => html("p", { class: `card ${finding.waived ? "waived" : finding.severity}` }, finding.message)),
    boundInWords(node),
    pairs("Agreement", agreements(node)),
    reproduction(node),
  ));
  for (const profile of document.querySelectorAll(".profile")) profile.hidden = !JSON.parse(profile.dataset.nodes).includes(node.place);
  byId("panel-foot").replaceChildren(html("div", {},
    pairs("Attributes", Object.entries(node.attributes ?? {})),
    pairs("Inputs", node.reads.map((number) => tensorRow(number, neighbour(node.sources, "writes", number)))),
    pairs("Outputs", node.writes.map((number) => tensorRow(number, neighbour(node.readers, "reads", number)))),
    pairs("In the original", originals.map((name) => [html("span", { class: "name" }, name.source), name.label])),
  ));
  byId("panel").scrollTop = 0;
}
