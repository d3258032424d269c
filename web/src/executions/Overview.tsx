import { useQuery } from "@tanstack/react-query";
import { Link } from "wouter";
import { api, readBody } from "../api/client";
import { useSubmission } from "../api/queries";
import type { Execution } from "../api/types";
import { formatCount } from "../lib/format";
import { links } from "../lib/links";
import type { TraceProps } from "../trace/feed";
import { CodeBlock } from "../ui/CodeBlock";
import { Callout, QueryResult } from "../ui/States";
import { countFailuresByLoop } from "../workflows/failures";
import { ListSummary } from "../workflows/ListSummary";
import { Answer } from "./Answer";
import { RetryList } from "./RetryList";

function Prompt({ execution: { runId, executionId } }: { execution: Execution }) {
  const path = { run_id: runId, command_id: executionId };
  const command = useQuery({
    queryKey: ["command", executionId],
    queryFn: () => readBody(api.GET("/api/v1/runs/{run_id}/commands/{command_id}", { params: { path } })),
    staleTime: Number.POSITIVE_INFINITY,
  });
  return (
    <QueryResult query={command}>{({ payload }) => <CodeBlock label="Message" value={payload.message} />}</QueryResult>
  );
}

function Inputs({ execution }: { execution: Execution }) {
  return (
    <QueryResult query={useSubmission(execution.executionId)}>
      {({ given }) => (
        <>
          {Object.entries(given).map(
            ([name, value]) => Array.isArray(value) && <ListSummary key={name} name={name} items={value} />,
          )}
          <CodeBlock label="Inputs" value={given} />
        </>
      )}
    </QueryResult>
  );
}

function FailedIterations({ execution, feed }: TraceProps) {
  if (!execution.failedIterations) return null;
  const title = `${formatCount(execution.failedIterations, "iteration")} failed`;
  if (execution.traceStatus === "expired") {
    return (
      <Callout tone="warning" title={title}>
        Their errors have expired with the trace, and the workflow can be retried only from its start.
      </Callout>
    );
  }
  const [node] = countFailuresByLoop(feed.rows)[0] ?? [];
  return (
    <Callout tone="warning" title={title}>
      Retry runs only what failed. Or{" "}
      <Link href={links.execution(execution.executionId, { tab: "graph", node })}>open the grid</Link> to see the errors
      and rerun a single iteration.
    </Callout>
  );
}

const REQUEST_VIEWS = { turn: Prompt, import: Prompt, workflow: Inputs, otlp: null };

/** The execution's result and request. Both are exact, because neither is read from the trace. */
export function Overview({ execution, feed }: TraceProps) {
  const RequestView = REQUEST_VIEWS[execution.kind];
  return (
    <div className="stack">
      <h2 className="label">{execution.terminalEvidence ? "Result" : "No result yet"}</h2>
      <FailedIterations execution={execution} feed={feed} />
      <Answer execution={execution} feed={feed} />
      <RetryList execution={execution} />
      {RequestView && (
        <>
          <h2 className="label margin-top">Request</h2>
          <RequestView execution={execution} />
        </>
      )}
    </div>
  );
}
