import type { Execution, ExecutionInfo } from "../api/types";
import { formatNumber } from "../lib/format";

export function getExecutionTitle({ workflowName, rerunIteration, preview, traceId }: ExecutionInfo): string {
  if (workflowName) return rerunIteration ? `${workflowName}: rerun of ${rerunIteration}` : workflowName;
  return preview || traceId;
}

/** Returns the answer from the result's outputs. Trace rows and streamed text are never used as the answer. */
export function getAnswer({ kind, outputs }: Execution): string | null {
  return kind !== "workflow" && typeof outputs?.text === "string" ? outputs.text : null;
}

export function formatTokenUsage({ traceSummary }: Execution): string {
  const { inputTokens = 0, outputTokens = 0 } = traceSummary?.usage ?? {};
  if (!inputTokens && !outputTokens) return "";
  return `${formatNumber(inputTokens)} in, ${formatNumber(outputTokens)} out`;
}
