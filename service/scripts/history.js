// The history keeps itself up to date, and remembers the ticked jobs from one of its pages or searches to the next.

const REFRESH_MS = 2000;

function keepHistory(listing, comparison) {
  const ticked = () => JSON.parse(sessionStorage.getItem("ticked") ?? "[]"); // Each is an id and a title.
  const [compare, untick] = comparison.querySelectorAll("button");
  let shown, timer;

  function showTicked(jobs = ticked()) {
    sessionStorage.setItem("ticked", JSON.stringify(jobs));
    for (const box of listing.querySelectorAll("input")) box.checked = jobs.some(([id]) => id === box.value);
    byId("ticked").value = jobs.length ? `Ticked: ${jobs.map(([, title]) => title).join(" and ")}` : "Tick them on any page.";
    [compare.disabled, untick.hidden] = [jobs.length !== 2, !jobs.length];
  }

  async function refresh() {
    const answer = document.hidden ? undefined : await fetch(`jobs/history${location.search}`).catch(() => null);
    const text = answer?.ok ? await answer.text().catch(() => shown) : shown;
    if (text !== shown) {
      const focused = [...listing.querySelectorAll("a, input")].find((each) => each === document.activeElement);
      listing.innerHTML = shown = text; // The service has escaped it, as it has the rest of the page.
      if (focused) [...listing.querySelectorAll(focused.tagName)].find((each) => each.outerHTML === focused.outerHTML)?.focus({ preventScroll: true });
      showTicked();
    }
    const why = answer?.status === 401 ? "You are no longer signed in" : "The service is out of reach";
    Object.assign(byId("stale"), { hidden: answer === undefined || answer?.ok, textContent: `${why}, so this history may be out of date.` });
    clearTimeout(timer);
    timer = setTimeout(refresh, REFRESH_MS);
  }

  listing.addEventListener("change", ({ target }) => {
    const others = ticked().filter(([id]) => id !== target.value);
    showTicked(target.checked ? [...others.slice(-1), [target.value, target.dataset.title]] : others);
  });
  comparison.addEventListener("reset", () => showTicked([]));
  comparison.addEventListener("submit", (event) => {
    event.preventDefault();
    const query = new URLSearchParams(ticked().map(([id]) => ["job", id]));
    showTicked([]);
    location.assign(`${comparison.action}?${query}`);
  });
  addEventListener("pageshow", () => (showTicked(), refresh()));
  document.addEventListener("visibilitychange", refresh);
  showTicked();
}

if (byId("listing")) keepHistory(byId("listing"), byId("comparison"));
