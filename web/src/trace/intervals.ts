import type { Row } from "../api/types";

type Interval = { start: number; end: number };

/** In order of precedence: time in which a tool call waits for its approval counts as `approval`. */
const TIME_CATEGORIES = { approval: "Approval wait", assistant: "Model", tool: "Tools", node: "Nodes" };

/** Returns the row's time interval, which ends at `now` if it is unfinished. An instantaneous row has none. */
export function getRowInterval(row: Row, now: number): Interval | null {
  const start = Date.parse(row.startedAt);
  if (row.durationMs !== null) return { start, end: start + row.durationMs };
  return row.status === "running" || row.status === "pending" ? { start, end: Math.max(now, start) } : null;
}

function measureUnion(intervals: Interval[]): number {
  let total = 0;
  let coveredUntil = Number.NEGATIVE_INFINITY;
  for (const { start, end } of intervals.sort((a, b) => a.start - b.start)) {
    total += Math.max(0, end - Math.max(start, coveredUntil));
    coveredUntil = Math.max(coveredUntil, end);
  }
  return total;
}

/** Returns the wall time of each category in milliseconds. Overlapping intervals are counted once. */
export function computeTimeByCategory(rows: Row[], now: number) {
  let intervals: Interval[] = [];
  let countedMs = 0;
  return Object.entries(TIME_CATEGORIES).map(([category, label]) => {
    intervals = intervals.concat(rows.flatMap((row) => (row.kind === category && getRowInterval(row, now)) || []));
    const categoryMs = measureUnion(intervals) - countedMs;
    countedMs += categoryMs;
    return { category, label, ms: categoryMs };
  });
}
