// The upload form: dropping files, the upload's progress, and a refusal beside the field that it names.

const form = document.getElementById("upload");
const [bar, progress, send] = ["progress", "output", "button"].map((tag) => form.querySelector(tag));
const TENSOR_FILE = /\.(npz|npy|pb|safetensors|json|csv|ctf|png|jpe?g)$/i;

function clearProblems() {
  for (const problem of form.querySelectorAll(".problem")) problem.textContent = "";
}

function refuse(detail) {
  const field = form.elements.namedItem(detail.match(/^\w+(?=[.:])/)?.[0]);
  document.getElementById(`problem-${field?.name ?? "form"}`).textContent = detail;
  field?.closest("details")?.setAttribute("open", "");
  field?.focus();
}

function fill(field, files) {
  if (files.length > 1 && !field.multiple) {
    refuse(`${field.name}: It takes one file, not ${files.map((file) => file.name).join(" and ")}.`);
  } else if (files.length) {
    const chosen = new DataTransfer();
    for (const file of files) chosen.items.add(file);
    field.files = chosen.files;
  }
}

// Anywhere but on another field, a drop is for the model and its inputs.
const zoneOf = (event) => event.target.closest?.(".drop") ?? document.getElementById("drop-model");
const highlight = (zone) => form.querySelectorAll(".drop").forEach((each) => each.classList.toggle("over", each === zone));

document.addEventListener("dragleave", () => highlight(null));
document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  highlight(zoneOf(event));
});
document.addEventListener("drop", (event) => {
  const [field, files] = [zoneOf(event).querySelector("input"), [...event.dataTransfer.files]];
  if (!files.length) return;
  event.preventDefault();
  highlight(null);
  clearProblems();
  const inputs = field.name === "model" ? files.filter((file) => TENSOR_FILE.test(file.name)) : [];
  fill(form.elements.inputs, inputs);
  fill(field, files.filter((file) => !inputs.includes(file)));
});

form.addEventListener("submit", (event) => {
  event.preventDefault();
  clearProblems();
  const request = new XMLHttpRequest(); // fetch does not tell an upload's progress.
  request.upload.onprogress = ({ loaded, total }) => {
    bar.value = loaded / total;
    progress.value = `${(loaded / 1e6).toFixed(1)} of ${(total / 1e6).toFixed(1)} MB sent`;
  };
  request.onloadend = () => {
    [send.disabled, bar.hidden, progress.value] = [false, true, ""];
    if (request.status === 202) location.assign(`jobs/${request.response.id}`);
    else if (request.status === 401) refuse("You are no longer signed in. Please reload the page.");
    else if (request.status) refuse(request.response?.detail ?? `The service answered ${request.status}.`);
    else refuse("The upload broke off: the service is out of reach, or a file is too large or cannot be read.");
  };
  [send.disabled, bar.hidden] = [true, false];
  request.open("POST", "api/v1/jobs");
  request.responseType = "json";
  request.send(new FormData(form));
});
