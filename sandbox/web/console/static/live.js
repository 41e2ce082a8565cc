// Keeps the parts marked `data-live` up to date, from the same HTML that a reload would get.

import { closeRequest } from "./answering.js";
import { localize } from "./times.js";

const INTERVAL = 1000; // milliseconds
const title = document.title;
const byId = (id) => document.getElementById(id);
let seen;

async function get(address) {
  const response = await fetch(address, { signal: AbortSignal.timeout(15000) });
  if (new URL(response.url).pathname === "/login") location.reload();
  if (!response.ok) throw new Error(response.statusText);
  return response;
}

async function parse(response) {
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  localize(page);
  return page;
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
  const pulse = await (await get(`/pulse?request=${byId("request")?.dataset.id ?? ""}`)).text();
  if (pulse === seen && !document.querySelector("[data-busy]")) return;
  const response = await get(location.href);
  if (byId("idle") && response.redirected) return location.replace(response.url);
  const page = await parse(response);
  const closed = page.querySelector("[data-closed]");
  if (closed) closeRequest(`No longer waiting. ${closed.textContent.trim()}`);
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

// One request searches only so much text. This goes on until the page is full.
export async function fillPage() {
  let older;
  while ((older = document.querySelector("#found:not([data-live]) #more a"))) {
    if (byId("calls").children.length >= Number(byId("more").dataset.pageSize)) return;
    const label = older.textContent;
    older.textContent = "Searching older calls…";
    const page = await get(older.href).then(parse).finally(() => (older.textContent = label));
    byId("calls").append(...page.getElementById("calls").children);
    byId("more").replaceWith(page.getElementById("more"));
  }
}
