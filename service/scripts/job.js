// Follows a job until it ends. The same address then has its report.

const card = document.getElementById("state");
const [state, bar, words] = [".badge", "progress", "span"].map((selector) => card.querySelector(selector));
const events = new EventSource(card.dataset.events);

events.addEventListener("progress", (event) => {
  const job = JSON.parse(event.data);
  const { done, total } = job.progress;
  state.textContent = job.state === "queued" ? "Queued" : "Running";
  if (total) bar.value = done / total;
  if (job.state === "queued") words.textContent = "Waiting for a worker.";
  else if (!total) words.textContent = "Running the model.";
  else words.textContent = done < total ? `${done} of ${total} nodes checked.` : "Checking the model as deployed.";
});
events.addEventListener("ended", () => location.reload());
// The browser connects again by itself, unless the service has refused it. The page then tells why.
events.addEventListener("error", () => events.readyState === EventSource.CLOSED && setTimeout(() => location.reload(), 2000));
