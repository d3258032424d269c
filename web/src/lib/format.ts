const DATE_TIME_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, {
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  fractionalSecondDigits: 3,
  hourCycle: "h23",
});
const RELATIVE_FORMAT = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const UNITS = [
  ["day", 86_400_000],
  ["hour", 3_600_000],
  ["minute", 60_000],
] as const;

export const formatDateTime = (time: string) => DATE_TIME_FORMAT.format(new Date(time));
export const formatTime = (time: string) => TIME_FORMAT.format(new Date(time));

export function formatRelativeTime(time: string, now: number): string {
  const offsetMs = Date.parse(time) - now;
  const [unit, unitMs] = UNITS.find(([, unitMs]) => Math.abs(offsetMs) >= unitMs) ?? [];
  if (unit) return RELATIVE_FORMAT.format(Math.round(offsetMs / unitMs), unit);
  return offsetMs > 15_000 ? "within a minute" : "just now";
}

export function formatDuration(ms: number | null): string {
  if (ms === null) return "";
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(1)} s`;
  const minutes = Math.floor(ms / 60_000);
  if (minutes < 60) return `${minutes}m ${Math.floor(ms / 1000) % 60}s`;
  return `${Math.floor(minutes / 60)}h ${minutes % 60}m`;
}

export const formatNumber = (n: number) => n.toLocaleString("en");
export const formatCount = (n: number, noun: string) => `${formatNumber(n)} ${noun}${n === 1 ? "" : "s"}`;

export const formatAsText = (value: unknown) =>
  typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? "");

/** Escapes the characters that can hide or reorder text, so that a user sees exactly what they approve. */
export const escapeInvisible = (text: string) =>
  text.replace(
    /(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu,
    (character) => `‹U+${character.codePointAt(0)?.toString(16).toUpperCase().padStart(4, "0")}›`,
  );

export function formatUsd(usd: number): string {
  const digits = usd < 0.0001 ? 6 : usd < 1 ? 4 : 2;
  return `$${usd.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: digits })}`;
}
