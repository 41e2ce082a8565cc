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
  Object.assign(document.getElementById("standing"), { textContent: message, hidden: false });
  for (const button of request.querySelectorAll("button:not([data-close])")) button.disabled = true;
}

request?.addEventListener("submit", (event) => {
  // A press that comes too early was meant for the page before. It also starts the wait anew,
  // so that no run of presses gets through.
  if (request.dataset.ready !== "true") event.preventDefault();
  settle();
});
addEventListener("pageshow", settle);
addEventListener("focus", settle);
document.addEventListener("visibilitychange", settle);
settle();
