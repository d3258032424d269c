import { Download } from "lucide-react";
import { Link, useLocation } from "wouter";
import { api, buildIdParams } from "../api/client";
import { useIsOwner } from "../api/queries";
import type { Execution } from "../api/types";
import { formatDuration, formatUsd } from "../lib/format";
import { links } from "../lib/links";
import { ExecutionStatus } from "../ui/Badge";
import { DeleteButton } from "../ui/Dialog";
import { PageHeader } from "../ui/PageHeader";
import { PropertyList, Timestamp } from "../ui/PropertyList";
import { ExecutionControls, PinButton } from "./ExecutionControls";
import { formatTokenUsage, getExecutionTitle } from "./summary";

export function ExecutionHeader({ execution }: { execution: Execution }) {
  const [, navigate] = useLocation();
  const { executionId, sessionId, workflowId, retryOf, rerunOf, rerunIteration } = execution;
  const cost = execution.traceSummary?.usage.costUsd ?? null;
  // Workflow ids are scoped to their owner, so for an admin the link would open a different workflow.
  const isOwner = useIsOwner(execution);
  const deleteExecution = async () => {
    await api.DELETE("/executions/{id}", buildIdParams(executionId));
    navigate(links.executions(), { replace: true });
  };
  return (
    <>
      <PageHeader
        title={getExecutionTitle(execution)}
        parent={["Executions", links.executions()]}
        badge={<ExecutionStatus execution={execution} />}
      >
        <ExecutionControls execution={execution} onRetried={(id) => navigate(links.execution(id))} />
        <PinButton execution={execution} />
        <a
          className="button"
          href={`/executions/${executionId}/export`}
          download
          title="Download every event and archive"
        >
          <Download /> <span className="wide-label">JSON</span>
        </a>
        {execution.terminalEvidence && (
          <DeleteButton noun="execution" action={deleteExecution}>
            Its result, trace and archives will be deleted permanently.
          </DeleteButton>
        )}
      </PageHeader>
      <div className="page-properties">
        <PropertyList
          inline
          items={{
            Started: <Timestamp time={execution.createdAt} />,
            Duration: execution.finishedAt && formatDuration(execution.durationMs),
            Model: [execution.provider, execution.model].filter(Boolean).join(" "),
            Tokens: formatTokenUsage(execution),
            Cost: formatTokenUsage(execution) && (cost === null ? "unknown" : formatUsd(cost)),
            Owner: execution.owner,
            Session: sessionId && <Link href={links.session(sessionId)}>turn {execution.turn}</Link>,
            Workflow: workflowId && isOwner ? <Link href={links.workflow(workflowId)}>{workflowId}</Link> : workflowId,
            Version: execution.workflowVersion,
            "Retry of": retryOf && <Link href={links.execution(retryOf)}>an earlier execution</Link>,
            "Rerun of": rerunOf && (
              <Link href={links.execution(rerunOf, { tab: "graph", node: rerunIteration })}>
                iteration {rerunIteration}
              </Link>
            ),
          }}
        />
      </div>
    </>
  );
}
