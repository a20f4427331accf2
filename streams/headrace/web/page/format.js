// Figures and times in words. Times are in UTC, as the command line gives them.

const LAST_TIME_MS = 253402300799000;
const UNITS = { gpu: 1, cpu: 1000, memory: 2 ** 30 };
const WORDS = { gpu: "GPU", gpus: "GPUs", cpu: "CPUs", mib: "MiB", hami: "HAMi" };

export const RESOURCES = { gpu: "GPUs", cpu: "CPU cores", memory: "Memory, GiB" };

export function number(value) {
  const size = Math.abs(value);
  return value.toLocaleString("en", {
    maximumFractionDigits: size >= 1000 ? 0 : size >= 100 ? 1 : 2,
  });
}

/** For an axis, where 5,000,000 has no room. */
export const brief = (value) =>
  value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

/** In GPUs, cores or GiB. */
export const scaled = (resource, value) => value / UNITS[resource];

export const amount = (resource, value) => (value < 0 ? "∞" : number(scaled(resource, value)));

export const count = (n, noun) => `${number(n)} ${noun}${number(n) === "1" ? "" : "s"}`;

export const percent = (part, whole) => `${whole ? Math.round((100 * part) / whole) : 0}%`;

export function timestamp(timeMs) {
  return new Date(Math.max(0, Math.min(timeMs, LAST_TIME_MS)))
    .toISOString()
    .slice(0, 19)
    .replace("T", " ");
}

export const clock = (timeMs) => timestamp(timeMs).slice(11);

/** As short as will do on an axis that spans this long. */
export function tickTime(timeMs, spanMs) {
  if (spanMs > 86_400_000) return timestamp(timeMs).slice(5, 16);
  return clock(timeMs).slice(0, spanMs > 600_000 ? 5 : 8);
}

export function duration(ms) {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  const [minutes, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(seconds / unit));
  if (days) return `${days} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes ? `${minutes} min` : `${seconds} s`;
}

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** `free_gpus` becomes `Free GPUs`. */
export const label = (name) =>
  sentence(
    name
      .split("_")
      .map((word) => WORDS[word] ?? word)
      .join(" "),
  );
