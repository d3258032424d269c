import { useMemo } from "react";
import type { Row } from "../api/types";
import { formatDuration } from "../lib/format";
import { useNow } from "../lib/time";
import type { TraceProps } from "../trace/feed";
import { computeTimeByCategory, getRowInterval } from "../trace/intervals";
import { TracePane } from "./TracePane";

const TICKS = [0, 0.25, 0.5, 0.75];
const toPercent = (fraction: number) => `${Math.min(Math.max(fraction, 0), 1) * 100}%`;

export function TimelineTab({ execution, feed }: TraceProps) {
  const now = useNow(execution.finishedAt ? null : 500);
  const start = Date.parse(execution.createdAt);
  const end = execution.finishedAt ? Date.parse(execution.finishedAt) : now;
  const totalMs = Math.max(end - start, 1);
  const rows = useMemo(() => feed.allRows.filter((row) => getRowInterval(row, end)), [feed.allRows, end]);
  const parts = useMemo(() => {
    const categories = computeTimeByCategory(rows, end);
    const otherMs = totalMs - categories.reduce((sum, { ms }) => sum + ms, 0);
    const other = { category: "other", label: "Queue, startup and other", ms: otherMs };
    return [...categories, other].filter(({ ms }) => ms > 0);
  }, [rows, end, totalMs]);

  const renderBar = (row: Row) => {
    const interval = getRowInterval(row, end) ?? { start, end: start };
    const left = toPercent((interval.start - start) / totalMs);
    const width = toPercent((interval.end - interval.start) / totalMs);
    return (
      <span className="track">
        <span data-category={row.tone === "danger" ? "failed" : row.kind} style={{ left, width }} />
      </span>
    );
  };
  const summary = feed.rows.length > 0 && (
    <>
      <section className="time-breakdown stack" aria-label="Time breakdown">
        <div className="time-bar">
          {parts.map(({ category, ms }) => (
            <span key={category} data-category={category} style={{ flexGrow: ms }} />
          ))}
        </div>
        <ul className="legend">
          {parts.map(({ category, label, ms }) => (
            <li key={category} className="flex-row">
              <i data-category={category} /> {label} <strong>{formatDuration(ms)}</strong>
              <span className="muted">{Math.round((100 * ms) / totalMs)}%</span>
            </li>
          ))}
        </ul>
      </section>
      <div className="row axis flex-row" aria-hidden>
        <span className="row-name flex-row" />
        <span className="track">
          {TICKS.map((tick) => (
            <b key={tick}>{formatDuration(tick * totalMs)}</b>
          ))}
        </span>
        <span className="row-time">{formatDuration(totalMs)}</span>
      </div>
    </>
  );
  return <TracePane execution={execution} feed={feed} rows={rows} header={summary} renderInline={renderBar} />;
}
