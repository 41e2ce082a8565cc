// The server writes times in UTC. These are the reader's own.

const parts = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const thisYear = new Intl.DateTimeFormat(undefined, parts);
const otherYear = new Intl.DateTimeFormat(undefined, { year: "numeric", ...parts });
const full = (moment) => (moment.getFullYear() === new Date().getFullYear() ? thisYear : otherYear).format(moment);
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
const units = [["day", 86400], ["hour", 3600], ["minute", 60]];

function ago(moment) {
  const seconds = (moment - Date.now()) / 1000;
  const [unit, length] = units.find(([, length]) => Math.abs(seconds) >= length) ?? [];
  if (unit) return relative.format(Math.round(seconds / length), unit).replace(".", "");
  return seconds > 5 ? "within a minute" : "just now";
}

export function localize(root) {
  for (const time of root.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    const text = time.dataset.style === "full" ? full(moment) : ago(moment);
    if (time.textContent !== text) time.textContent = text;
    time.title = moment.toString();
  }
}
