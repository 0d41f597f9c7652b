// Sorting, filtering and searching the tables that the server wrote. Only the rows in view stay in the document.

const MORE_ROWS = 200;
const FIGURE_WORDS = { infinite: Infinity, identical: Infinity, "not finite": -Infinity, "nothing alike": -Infinity };
const collator = new Intl.Collator("en", { numeric: true });
const tables = {}; // By id: all of its rows, and how to mark one.

function sortedRows(rows, header, sign) {
  const numeric = header.classList.contains("number");
  const keyed = rows.map((row) => {
    const text = row.cells[header.cellIndex].textContent.trim();
    return { row, key: numeric ? (FIGURE_WORDS[text] ?? parseFloat(text)) : text };
  });
  const order = numeric ? (a, b) => (a > b) - (a < b) : collator.compare;
  // A row without a figure comes last either way.
  keyed.sort((a, b) => Number.isNaN(a.key) - Number.isNaN(b.key) || sign * order(a.key, b.key));
  return keyed.map(({ row }) => row);
}

function enliven(tools) {
  const table = byId(tools.dataset.tools);
  const [search, status, count] = ["input", "select", "output"].map((tag) => tools.querySelector(tag));
  const headers = [...table.tHead.rows[0].cells];
  let rows = [...table.tBodies[0].rows], marked, shownLimit;
  const first = rows.filter((row) => !row.hidden).length;
  const textOf = (row) => (row.text ??= [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());

  function show(limit) {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = rows
      .filter((row) => !status?.value || row.dataset.status.split(",").includes(status.value))
      .filter((row) => words.every((word) => textOf(row).includes(word)));
    const within = found.slice(0, (shownLimit = limit));
    const shown = marked && !within.includes(marked) ? [marked, ...within] : within;
    for (const row of shown) row.hidden = false;
    table.tBodies[0].replaceChildren(...shown);
    count.value = found.length < rows.length ? `${found.length} of ${rows.length} match` : `${rows.length} in all`;
    more.hidden = within.length === found.length;
  }

  const more = html("button", { class: "more", click: () => show(shownLimit + MORE_ROWS) }, "Show more");
  table.parentElement.after(more);
  // A marked row that would be out of view comes first, until the table is searched or sorted.
  const mark = (row) => {
    if (row === marked) return;
    for (const each of rows) markCurrent(each, each === row);
    marked = row;
    show(shownLimit);
  };
  const showAnew = () => ((marked = null), show(first));
  tables[table.id] = { rows, mark };
  tools.addEventListener("input", showAnew);
  for (const header of headers) {
    const initially = header.dataset.first ?? (header.classList.contains("number") ? "descending" : "ascending");
    const click = () => {
      const direction = { ascending: "descending", descending: "ascending" }[header.ariaSort] ?? initially;
      for (const each of headers) each.ariaSort = each === header ? direction : null;
      rows = sortedRows(rows, header, direction === "ascending" ? 1 : -1);
      showAnew();
    };
    header.replaceChildren(html("button", { click }, header.textContent));
  }
  show(first);
}

document.querySelectorAll("[data-tools]").forEach(enliven);
