import type { ReactNode } from "react";
import { formatDateTime, formatRelativeTime } from "../lib/format";
import { useNow } from "../lib/time";
import { CopyButton } from "./Button";

/** A definition list. Items with an empty value are omitted. */
export function PropertyList({ items, inline }: { items: Record<string, ReactNode>; inline?: boolean }) {
  const entries = Object.entries(items).filter(([, value]) => value || value === 0);
  return (
    <dl className={inline ? "properties-inline" : "properties"}>
      {entries.map(([name, value]) => (
        <div key={name} className={inline ? "flex-row" : undefined}>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}

export function CopyableId({ value }: { value: string }) {
  return (
    <span className="copyable-id flex-row justify-between">
      <code>{value}</code>
      <CopyButton text={value} label={`Copy ${value}`} />
    </span>
  );
}

export function Timestamp({ time, exact }: { time: string; exact?: boolean }) {
  const relativeTime = formatRelativeTime(time, useNow(15_000));
  return (
    <time dateTime={time} title={formatDateTime(time)}>
      {exact ? `${formatDateTime(time)} (${relativeTime})` : relativeTime}
    </time>
  );
}
