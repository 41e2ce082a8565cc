// An answer counts only for a request that has been on the screen, and still waits.

const SETTLE = 600; // milliseconds
const request = document.getElementById("request");
let timer;
let over = false;

function settle() {
  if (!request) return;
  clearTimeout(timer);
  request.dataset.ready = "false";
  if (!over && !document.hidden) timer = setTimeout(() => (request.dataset.ready = "true"), SETTLE);
}

export function closeRequest(message) {
  if (!request || over) return;
  over = true;
  settle();
  request.classList.add("over");
  const standing = document.getElementById("standing");
  standing.firstChild.textContent = message;
  standing.hidden = false;
  // The dialogs still open, so that a reason typed blind lands in one and is not read as keys.
  for (const button of request.querySelectorAll("[name=answer]")) button.disabled = true;
}

request?.addEventListener("submit", (event) => {
  if (event.submitter.name !== "answer") return;
  // A press that comes too early was meant for the page before. It also starts the wait anew,
  // so that no run of presses gets through.
  if (request.dataset.ready !== "true") event.preventDefault();
  settle();
});
// The server has the arguments that were not touched, and they may be too large to send.
request?.addEventListener("formdata", ({ target, formData }) => {
  for (const box of target.querySelectorAll("textarea:not([data-typed])")) {
    if (box.value === box.defaultValue) formData.delete(box.name);
  }
});
addEventListener("pageshow", settle);
document.addEventListener("keydown", ({ key, target }) => {
  // So does typing that is meant for somewhere else.
  const stray = /^\p{L}$/u.test(key) && !document.querySelector(`[data-key="${key}"]`);
  if (!target.closest("dialog") && (stray || request?.dataset.ready === "false")) settle();
});
document.addEventListener("visibilitychange", settle);
settle();

if (request) {
  const covered = request.querySelector(".actions").offsetHeight;
  const showHint = (entries) => (document.getElementById("below").hidden = entries.at(-1).isIntersecting);
  const aboveTheButtons = { rootMargin: `1000000px 0px -${covered}px` };
  new IntersectionObserver(showHint, aboveTheButtons).observe(document.getElementById("end"));
}
