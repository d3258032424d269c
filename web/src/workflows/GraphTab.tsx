import { useMemo } from "react";
import { useSubmission } from "../api/queries";
import type { Execution, NodeInfo } from "../api/types";
import { Overview } from "../executions/Overview";
import { formatDuration } from "../lib/format";
import { useViewParams } from "../lib/links";
import type { TraceProps } from "../trace/feed";
import { CodeBlock } from "../ui/CodeBlock";
import { QueryResult } from "../ui/States";
import { countFailuresByLoop, filterNestedLoops } from "./failures";
import { Graph, type NodeState } from "./Graph";
import { NodePanel } from "./NodePanel";

function describeNode({ progress, type, status, durationMs, reused }: NodeInfo): string {
  if (!progress) return `${type} · ${reused ? "reused" : status === "completed" ? formatDuration(durationMs) : status}`;
  const done = progress.total === null ? `${progress.completed} done` : `${progress.completed} of ${progress.total}`;
  return progress.failed ? `${done} · ${progress.failed} failed` : done;
}

/** A rerun executes one iteration: its ancestors have the rerun's status, and nodes outside it are skipped. */
function inferStatusWithoutRow({ rerunIteration, status }: Execution, path: string): string {
  if (!rerunIteration || path.startsWith(`${rerunIteration}.`)) return "pending";
  return rerunIteration.startsWith(`${path}.`) ? status : "skipped";
}

export default function GraphTab({ execution, feed }: TraceProps) {
  const [view, updateView] = useViewParams();
  const nodeRows = useMemo(
    () => new Map(feed.rows.filter((row) => row.kind === "node").map((row) => [row.nodeId, row])),
    [feed.rows],
  );
  const failures = useMemo(() => countFailuresByLoop(feed.rows), [feed.rows]);
  const getDirectState = (path: string): NodeState => {
    // In a rerun, `execution.nodes` has the iteration's nodes, whose ids may equal those of top-level nodes.
    const node = !execution.rerunIteration && Object.hasOwn(execution.nodes, path) ? execution.nodes[path] : undefined;
    if (node) return { status: node.status, note: describeNode(node) };
    const row = nodeRows.get(path);
    const failedCount = failures.find(([loop]) => loop === path)?.[1];
    const status = row?.status ?? inferStatusWithoutRow(execution, path);
    if (!row) return { status, note: "" };
    const detail = failedCount ? `${failedCount} failed` : formatDuration(row.durationMs) || row.status;
    return { status, note: `#${path.split(".").at(-2)} · ${detail}` };
  };
  const getNodeState = (path: string): NodeState => {
    const state = getDirectState(path);
    const nestedCount = filterNestedLoops(failures, path).reduce((sum, [, failedCount]) => sum + failedCount, 0);
    const hidesFailures = nestedCount && state.status === "completed" && !failures.some(([loop]) => loop === path);
    return hidesFailures ? { ...state, note: `${nestedCount} failed inside` } : state;
  };
  const selectNode = (node: string) => updateView({ node });

  return (
    <QueryResult query={useSubmission(execution.executionId)}>
      {({ graph, definition }) => {
        const selected = view.node ?? execution.rerunIteration ?? graph.find((node) => node.type === "loop")?.id ?? "";
        return (
          <div className="split">
            <Graph nodes={graph} live={{ getNodeState, selected, onSelect: selectNode }} />
            <section className="side-panel stack" aria-label="Node">
              {selected ? (
                <NodePanel
                  execution={execution}
                  feed={feed}
                  graph={graph}
                  failures={failures}
                  path={selected}
                  onSelect={selectNode}
                />
              ) : (
                <Overview execution={execution} feed={feed} />
              )}
              <details className="stack margin-top">
                <summary className="muted">Submitted definition</summary>
                <CodeBlock label="Definition" value={definition} />
              </details>
            </section>
          </div>
        );
      }}
    </QueryResult>
  );
}
