import type { Execution } from "../api/types";
import { formatCount, formatDateTime } from "../lib/format";
import { ApiErrorMessage, Callout } from "../ui/States";
import type { TraceFeed, TraceProps } from "./feed";

/** Warns if the trace has expired or has missing events. */
export function TraceLossCallout({ execution, status }: { execution: Execution; status: TraceFeed["status"] }) {
  const expiresAt = execution.retention.traceExpiresAt;
  switch (status ?? execution.traceStatus) {
    case "expired":
      return (
        <Callout tone="warning" title="Trace expired">
          Its rows and logs were retained
          {expiresAt ? ` until ${formatDateTime(expiresAt)}` : " for the retention period"}. The result, the ids and the
          terminal evidence remain. To keep a trace longer, pin its execution before it expires.
        </Callout>
      );
    case "missing":
      return (
        <Callout tone="danger" title="Trace missing">
          Events are missing from the event store, so the rows shown are incomplete. The result and the terminal
          evidence remain. An admin can check the store with <code>wakeline verify</code>.
        </Callout>
      );
    default:
      return null;
  }
}

export function FeedErrors({ execution, feed }: TraceProps) {
  return (
    <>
      <TraceLossCallout execution={execution} status={feed.status} />
      <ApiErrorMessage error={feed.error} />
    </>
  );
}

export function formatRowCount({ rows, noiseEventCount, caughtUp, error }: TraceFeed): string {
  const rowCount = formatCount(rows.length, "row");
  if (!caughtUp) return `${rowCount} so far${error ? "" : ", loading more…"}`;
  return noiseEventCount ? `${rowCount}, ${formatCount(noiseEventCount, "routine event")} omitted` : rowCount;
}
