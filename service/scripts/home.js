// The upload form: dropping files, the upload's progress, and a refusal beside the field that it names.

const form = byId("upload");
const [bar, progress, send] = [form.querySelector("progress"), byId("sent"), byId("check")];
const TENSOR_FILE = /\.(npz|npy|pb|safetensors|json|csv|ctf|png|jpe?g)$/i;
const namesOf = (files) => [...files].map((file) => file.name).join(", ");
const chosenBefore = new Map(); // By field.

function clearProblems() {
  for (const problem of form.querySelectorAll(".problem")) problem.textContent = "";
}

function refuse(detail) {
  // The service says "options.device" of what the page has as "option.device", or as a part of "options".
  const [, name = "", part] = detail.match(/^(\w+)(?:\.(\w+))?[.:]/) ?? [];
  const field = form.elements.namedItem(`option.${part}`) ?? form.elements.namedItem(name);
  (byId(`problem-${field?.name}`) ?? byId("problem-form")).textContent = detail.replace(/^option\.\w+: /, "");
  field?.closest("details")?.setAttribute("open", "");
  field?.focus();
}

function choose(field, files) {
  const chosen = new DataTransfer();
  for (const file of files) chosen.items.add(file);
  field.files = chosen.files;
  tellChosen(field);
}

// Says what the field now holds and what that has replaced, and offers to empty it.
function tellChosen(field) {
  const [zone, files] = [field.closest(".drop"), [...field.files]];
  const kept = [...zone.querySelectorAll(".kept input")];
  const before = chosenBefore.get(field) ?? [];
  const replaced = files.length ? before.filter((file) => !files.includes(file)) : [];
  if (!before.length !== !files.length) for (const box of kept) box.checked = !files.length;
  chosenBefore.set(field, files);
  const words = `${namesOf(files)}${replaced.length ? `, in place of ${namesOf(replaced)}` : ""} `;
  const remove = html("button", { type: "button", class: "link", click: () => choose(field, []) }, "Remove");
  zone.querySelector(".chosen").replaceChildren(...(files.length ? [words, remove] : []));
}

// A drop is taken whole or not at all. Inputs join those that are there, unless they have the same name.
function take(field, files) {
  const inputs = field.name === "model" ? files.filter((file) => TENSOR_FILE.test(file.name)) : [];
  const own = files.filter((file) => !inputs.includes(file));
  if (own.length > 1 && !field.multiple) {
    return refuse(`${field.name}: It takes one file, not ${own.map((file) => file.name).join(" and ")}. Nothing was changed.`);
  }
  for (const [target, dropped] of [[field, own], [form.elements.inputs, inputs]]) {
    const staying = [...target.files].filter((file) => target.multiple && dropped.every(({ name }) => name !== file.name));
    if (dropped.length) choose(target, [...staying, ...dropped]);
  }
}

// Anywhere but on another field, a drop is for the model and its inputs.
const zoneOf = (event) => event.target.closest?.(".drop") ?? byId("drop-model");
const highlight = (zone) => form.querySelectorAll(".drop").forEach((each) => each.classList.toggle("over", each === zone));

document.addEventListener("dragleave", () => highlight(null));
document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  highlight(zoneOf(event));
});
document.addEventListener("drop", (event) => {
  const files = [...event.dataTransfer.files];
  if (!files.length) return;
  event.preventDefault();
  highlight(null);
  clearProblems();
  take(zoneOf(event).querySelector("[type=file]"), files);
});
form.addEventListener("change", ({ target }) => target.type === "file" && tellChosen(target));
form.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);

function showSending(sending) {
  [send.disabled, bar.hidden, progress.value] = [sending, !sending, ""];
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (send.disabled) return;
  clearProblems();
  const request = new XMLHttpRequest(); // fetch does not tell an upload's progress.
  request.upload.onprogress = ({ loaded, total }) => {
    bar.value = loaded / total;
    progress.value = `${(loaded / 1e6).toFixed(1)} of ${(total / 1e6).toFixed(1)} MB sent`;
  };
  request.onloadend = () => {
    if (request.status === 202) return location.assign(`${form.action}/${request.response.id}`);
    showSending(false);
    if (request.status === 401) refuse("You are no longer signed in. Sign in in another tab, and press Check again.");
    else if (request.status) refuse(request.response?.detail ?? `The service answered ${request.status}.`);
    else refuse("The upload broke off: the service is out of reach, or a file is too large or cannot be read.");
  };
  showSending(true);
  request.open("POST", form.action);
  request.setRequestHeader("Accept", "application/json");
  request.responseType = "json";
  request.send(new FormData(form));
});

// A page that the browser has kept comes back as it was left, and a Check from it is a new one.
addEventListener("pageshow", () => {
  showSending(false);
  for (const once of document.getElementsByName("once")) once.value = crypto.getRandomValues(new Uint32Array(4)).join("-");
  form.querySelectorAll("[type=file]").forEach(tellChosen);
});
