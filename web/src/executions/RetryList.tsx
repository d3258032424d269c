import { useQuery } from "@tanstack/react-query";
import { Link } from "wouter";
import { buildExecutionQuery, POLL_INTERVAL_MS } from "../api/queries";
import type { Execution } from "../api/types";
import { links } from "../lib/links";
import { StatusBadge } from "../ui/Badge";
import { Timestamp } from "../ui/PropertyList";

const MAX_LISTED_PATHS = 10;
const UNFINISHED_STATUSES = ["accepted", "running", "paused"];

export const listUnfinishedRetries = ({ retries }: Execution) =>
  retries.filter(({ status }) => UNFINISHED_STATUSES.includes(status));

/** A finished execution has no live feed, so it is polled while one of its retries is unfinished. */
export function useRetryPolling(execution: Execution) {
  const enabled = listUnfinishedRetries(execution).length > 0;
  useQuery({ ...buildExecutionQuery(execution.executionId), enabled, refetchInterval: POLL_INTERVAL_MS });
}

function describeFixes({ fixed, fixedCount }: Execution["retries"][number]) {
  const remainder = fixedCount - MAX_LISTED_PATHS;
  return `Fixed ${fixed.slice(0, MAX_LISTED_PATHS).join(", ")}${remainder > 0 ? ` and ${remainder} more` : ""}`;
}

/** The later retries and reruns of an execution, with the failures that each one fixed. */
export function RetryList({ execution: { retries } }: { execution: Execution }) {
  if (retries.length === 0) return null;
  return (
    <section className="stack" aria-label="Retries and reruns">
      <h2 className="label margin-top">Retries and reruns</h2>
      {retries.map((retry) => (
        <div key={retry.executionId}>
          <div className="flex-row">
            <StatusBadge status={retry.status} />
            <Link href={links.execution(retry.executionId)}>
              {retry.rerunIteration ? `Rerun of ${retry.rerunIteration}` : "Retry"}
            </Link>
            <span className="muted">
              <Timestamp time={retry.createdAt} />
            </span>
          </div>
          {retry.fixedCount > 0 && <p className="muted small">{describeFixes(retry)}</p>}
        </div>
      ))}
    </section>
  );
}
