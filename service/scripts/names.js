// The name mappings as files. They are made here, so that a saved page offers them too.

function csvCell(value) {
  const text = /^\s*[=+\-@]|^[\t\r]/.test(value ?? "") ? `'${value}` : (value ?? ""); // A spreadsheet would run it as a formula.
  return `"${text.replaceAll('"', '""')}"`;
}

function download(name, type, text) {
  html("a", { download: name, href: URL.createObjectURL(new Blob([text], { type })) }).click();
}

function offerNames(names) {
  const rows = [Object.keys(names[0]), ...names.map(Object.values)];
  // Without the byte order mark, Excel does not read it as UTF-8.
  const csv = () => `\ufeff${rows.map((row) => `${row.map(csvCell).join(",")}\r\n`).join("")}`;
  byId("names-csv").onclick = () => download("names.csv", "text/csv", csv());
  byId("names-json").onclick = () => download("names.json", "application/json", JSON.stringify(names, null, 1));
}
