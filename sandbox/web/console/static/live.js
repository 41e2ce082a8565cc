// Keeps the parts marked `data-live` up to date, from the same HTML that a reload would get.

import { closeRequest } from "./answering.js";
import { localize } from "./times.js";

const INTERVAL = 1000; // milliseconds
const title = document.title;
const byId = (id) => document.getElementById(id);
const shown = (page) => page.getElementById("request")?.dataset.shown.split(" ") ?? [];
let seen;

async function get(address) {
  const response = await fetch(address, { signal: AbortSignal.timeout(15000) });
  if (new URL(response.url).pathname === "/login") location.reload();
  if (!response.ok) throw new Error(response.statusText);
  return response;
}

function swap(part, fresh) {
  if (!fresh || part.isEqualNode(fresh)) return true;
  const selection = getSelection();
  if (!selection.isCollapsed && selection.containsNode(part, true)) return false;
  const focused = document.activeElement.id;
  const scrolled = part.scrollTop;
  part.replaceWith(fresh);
  fresh.scrollTop = scrolled;
  if (focused) byId(focused)?.focus({ preventScroll: true });
  return true;
}

async function refresh() {
  const pulse = await (await get(`/pulse?shown=${shown(document).join("+")}`)).text();
  if (pulse === seen && !document.querySelector("[data-busy]")) return;
  const alone = shown(document).length === 1 && `/inbox/${byId("request").dataset.id}?alone=1`;
  const response = await get(alone || location.href);
  if (byId("idle") && response.redirected) return location.replace(response.url);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  localize(page);
  const closed = page.querySelector("[data-closed]");
  if (closed) closeRequest(`No longer waiting. ${closed.textContent.trim()}`);
  else if (shown(document).some((each) => !shown(page).includes(each))) closeRequest("This has changed.");
  const parts = [...document.querySelectorAll("[data-live]")];
  if (parts.map((part) => swap(part, page.getElementById(part.id))).every(Boolean)) seen = pulse;
}

function showCount() {
  const waiting = Number(byId("nav").dataset.waiting);
  document.title = waiting ? `(${waiting}) ${title}` : title;
}

export async function follow() {
  for (let took = 0; ; ) {
    localize(document);
    showCount();
    // A page that is slow to make is asked for less often.
    await new Promise((resume) => setTimeout(resume, INTERVAL + Math.min(5 * took, 10000)));
    const began = performance.now();
    byId("offline").hidden = await refresh().then(() => true, () => false);
    took = performance.now() - began;
  }
}
