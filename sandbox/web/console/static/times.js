// The server writes times in UTC. These are the reader's own.

const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const formats = {
  clock: new Intl.DateTimeFormat(undefined, clock),
  full: new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", ...clock }),
};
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
    const text = formats[time.dataset.style]?.format(moment) ?? ago(moment);
    if (time.textContent !== text) time.textContent = text;
    time.title = moment.toString();
  }
}
