// Keys and dialogs. A key presses the control that names it in `data-key`.

import { follow } from "./live.js";

function switchTheme() {
  const style = document.documentElement.style;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (style.colorScheme || system) === "dark" ? "light" : "dark";
  style.colorScheme = next === system ? "" : next;
  localStorage.setItem("theme", style.colorScheme);
}

function move(step) {
  const rows = [...document.querySelectorAll("a.row")];
  const at = rows.indexOf(document.activeElement);
  rows[at < 0 ? 0 : at + step]?.focus();
}

function search() {
  const box = document.getElementById("search");
  if (box) box.select();
  else location.assign("/log#search");
}

// In the inbox, j and k belong to links.
const queue = document.getElementById("queue");
const actions = { "/": search, ...(!queue && { j: () => move(1), k: () => move(-1) }) };

document.addEventListener("keydown", (event) => {
  if (event.isComposing) return; // the key belongs to an input method
  if (event.key === "Enter" && !event.shiftKey && event.target.matches("[data-line]")) event.preventDefault();
  const dialog = document.querySelector("dialog[open]");
  if (dialog && event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    dialog.querySelector("button.primary").click();
  }
  if (dialog || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, textarea, select")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const control = document.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
  // A key that is held down may have been pressed on the page before.
  const action = actions[event.key] ?? (control && !event.repeat && (() => control.click()));
  if (action) {
    event.preventDefault();
    action();
  }
});

document.addEventListener("click", ({ target }) => {
  document.getElementById(target.closest("[data-open]")?.dataset.open)?.showModal();
  target.closest("[data-close]")?.closest("dialog").close();
  if (target.closest("[data-theme]")) switchTheme();
});

// A second click on Undo or Stop, while the first is under way, must not do it twice.
let sent = false;
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post" || event.submitter?.name === "answer") return;
  if (sent) event.preventDefault();
  sent = true;
});
addEventListener("pageshow", () => (sent = false));

const filters = document.querySelector(".filters");
filters?.addEventListener("change", ({ target }) => {
  if (target.matches("select, [type=checkbox]")) filters.requestSubmit();
});
filters?.addEventListener("submit", () => {
  filters.zone.value ||= Intl.DateTimeFormat().resolvedOptions().timeZone;
});
// Back can bring a page from memory, with its fields as they were changed for the next one.
addEventListener("pageshow", ({ persisted }) => persisted && filters?.reset());

const current = queue?.querySelector("[aria-current]");
if (current) queue.scrollTop = current.offsetTop - queue.clientHeight / 2;

document.querySelector("dialog [data-opens]")?.closest("dialog").showModal();
follow();
