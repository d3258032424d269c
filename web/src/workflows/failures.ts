import type { Row } from "../api/types";

const ITERATION_PATH = /^(.+)\.\d+$/;

/** Counts failed iterations by loop path. Only the trace rows cover nested loops and loops in subflows. */
export function countFailuresByLoop(rows: Row[]): [loop: string, failed: number][] {
  // A retried loop has several rows for one iteration, and the last one applies.
  const statuses = new Map(rows.filter((row) => row.kind === "node").map((row) => [row.nodeId ?? "", row.status]));
  const loops = new Map<string, number>();
  for (const [path, status] of statuses) {
    const loop = status === "failed" && ITERATION_PATH.exec(path)?.[1];
    if (loop) loops.set(loop, (loops.get(loop) ?? 0) + 1);
  }
  return [...loops];
}

export const filterNestedLoops = (failures: [string, number][], path: string) =>
  failures.filter(([loop]) => loop.startsWith(`${path}.`));
