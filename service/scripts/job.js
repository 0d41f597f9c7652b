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
events.addEventListener("error", () => {
  state.textContent = "Connection lost";
  words.textContent = "The job may well go on. Trying to reach the service again.";
  bar.removeAttribute("value");
  if (events.readyState === EventSource.CLOSED) reloadOnceItAnswers(); // Otherwise the browser connects again by itself.
});
addEventListener("pageshow", (event) => event.persisted && location.reload());

// It has refused the stream, and the page will tell why. A proxy's error page would end the attempts.
async function reloadOnceItAnswers() {
  await new Promise((resume) => setTimeout(resume, 2000));
  const answer = await fetch(location.href).catch(() => null);
  if (answer && answer.status < 500) location.reload();
  else reloadOnceItAnswers();
}
