import { Download } from "lucide-react";
import { type ReactNode, useMemo } from "react";
import type { GraphNode, Row } from "../api/types";
import { formatCount } from "../lib/format";
import type { TraceProps } from "../trace/feed";
import { RowDetail } from "../trace/RowDetail";
import { InlineRows } from "../trace/RowList";
import { Badge, StatusBadge } from "../ui/Badge";
import { Button } from "../ui/Button";
import { CodeBlock } from "../ui/CodeBlock";
import { Callout, ExecutionError } from "../ui/States";
import { filterNestedLoops } from "./failures";
import { IterationGrid, RerunButton } from "./IterationGrid";

const MAX_LISTED_LOOPS = 12;

const isIndex = (segment: string) => /^\d+$/.test(segment);

function findNode(graph: GraphNode[], segments: string[]): GraphNode | undefined {
  let match: GraphNode | undefined;
  for (const id of segments.filter((segment) => !isIndex(segment)))
    match = (match?.nodes ?? graph).find((node) => node.id === id);
  return match;
}

type NodeTraceProps = TraceProps & { path: string; children?: ReactNode };

/** Shows the trace row of the node or iteration at `path` with its nested rows, or `children` if it has no row. */
function NodeTrace({ execution: { executionId }, feed, path, children }: NodeTraceProps) {
  const [nodeRow, nestedRows] = useMemo(() => {
    const rows = feed.rows.filter(({ nodeId }) => nodeId === path || nodeId?.startsWith(`${path}.`));
    const isNodeRow = (row: Row) => row.kind === "node" && row.nodeId === path;
    return [rows.findLast(isNodeRow), rows.filter((row) => !isNodeRow(row))];
  }, [feed.rows, path]);
  if (!nodeRow) return children ?? <p className="muted">{feed.caughtUp ? "No trace rows." : "Loading the trace…"}</p>;
  return (
    <>
      <RowDetail executionId={executionId} row={nodeRow} />
      {nestedRows.length > 0 && (
        <div className="inline-trace">
          <InlineRows key={path} executionId={executionId} rows={nestedRows} />
        </div>
      )}
    </>
  );
}

/** The trace has only a redacted and truncated copy of an output. */
function OutputLink({ executionId, path }: { executionId: string; path: string }) {
  return (
    <a
      className="button"
      href={`/executions/${executionId}/outputs/${encodeURIComponent(path)}`}
      download={`${path}.json`}
      aria-label={`Exact output of ${path}`}
    >
      <Download /> Exact output
    </a>
  );
}

type SelectionProps = { failures: [loop: string, failed: number][]; path: string; onSelect: (path: string) => void };

/** Links to nested loops with failed iterations. With on_error: continue they complete, which hides the failures. */
function NestedFailures({ failures, path, onSelect }: SelectionProps) {
  const loops = filterNestedLoops(failures, path);
  if (loops.length === 0) return null;
  return (
    <Callout tone="warning" title="Nested iterations failed">
      <div className="flex-row wrap margin-top">
        {loops.slice(0, MAX_LISTED_LOOPS).map(([loop, failedCount]) => (
          <Button key={loop} onClick={() => onSelect(loop)}>
            <code className="truncate">{loop}</code> {failedCount} failed
          </Button>
        ))}
        {loops.length > MAX_LISTED_LOOPS && `and ${formatCount(loops.length - MAX_LISTED_LOOPS, "more loop")}`}
      </div>
    </Callout>
  );
}

type Props = TraceProps & SelectionProps & { graph: GraphNode[] };

export function NodePanel({ graph, failures, path, onSelect, ...traceProps }: Props) {
  const { execution, feed } = traceProps;
  const segments = path.split(".");
  const index = isIndex(segments.at(-1) ?? "") ? Number(segments.pop()) : undefined;
  const nodePath = segments.join(".");
  const node = findNode(graph, segments);
  const state = node && segments.length === 1 && !execution.rerunIteration ? execution.nodes[nodePath] : undefined;
  // A subflow's nodes are not in the graph, so a loop among them is detected by its iterations.
  const isLoop = node
    ? node.type === "loop"
    : index !== undefined || feed.rows.some((row) => row.nodeId === `${path}.0`);
  const hasCompletedRow = (id: string) => feed.rows.some((row) => row.nodeId === id && row.status === "completed");
  const isCompleted = hasCompletedRow(path);
  const hasOutput = state ? state.status === "completed" : hasCompletedRow(nodePath);
  return (
    <>
      <div className="flex-row wrap">
        <h2>{nodePath}</h2>
        {node && <Badge>{node.type}</Badge>}
        {state?.reused && <Badge title="Its output was taken from an earlier execution">reused</Badge>}
        {hasOutput && <OutputLink executionId={execution.executionId} path={nodePath} />}
      </div>
      <NestedFailures failures={failures} path={path} onSelect={onSelect} />
      {isLoop ? (
        <>
          <ExecutionError error={state?.error ?? null} />
          <IterationGrid
            key={nodePath}
            execution={execution}
            loop={nodePath}
            selectedIndex={index}
            onSelect={(newIndex) => onSelect(newIndex === undefined ? nodePath : `${nodePath}.${newIndex}`)}
          />
          {index !== undefined && (
            <>
              <div className="flex-row margin-top">
                <h2 className="grow">Iteration {index}</h2>
                {isCompleted && <OutputLink executionId={execution.executionId} path={path} />}
                <RerunButton execution={execution} loop={nodePath} index={index} isCompleted={isCompleted} />
              </div>
              <NodeTrace {...traceProps} path={path} />
            </>
          )}
        </>
      ) : (
        <NodeTrace {...traceProps} path={path}>
          {state && (
            <>
              <StatusBadge status={state.status} />
              <ExecutionError error={state.error} />
              {state.output != null && <CodeBlock label="Output" value={state.output} />}
            </>
          )}
        </NodeTrace>
      )}
    </>
  );
}
