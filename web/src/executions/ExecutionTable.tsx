import { FileInput, MessageSquare, Pin, RadioTower, Workflow } from "lucide-react";
import { Link } from "wouter";
import type { ExecutionInfo } from "../api/types";
import { formatDuration } from "../lib/format";
import { links } from "../lib/links";
import { Badge, ExecutionStatus } from "../ui/Badge";
import { Timestamp } from "../ui/PropertyList";
import { getExecutionTitle } from "./summary";

const ICONS = { turn: MessageSquare, workflow: Workflow, otlp: RadioTower, import: FileInput };

function KindIcon({ kind }: Pick<ExecutionInfo, "kind">) {
  const Icon = ICONS[kind];
  return <Icon className="muted wide-only" />;
}

function describeTarget({ kind, providerProfile, model, workspace }: ExecutionInfo): string {
  if (kind === "workflow") return workspace;
  return [providerProfile ?? (kind === "otlp" ? "OTLP" : "imported"), model].filter(Boolean).join(" · ");
}

export function ExecutionTable({ items, showOwner }: { items: ExecutionInfo[]; showOwner: boolean }) {
  return (
    <table className="table">
      <thead>
        <tr>
          <th className="column-status">Status</th>
          <th>Request</th>
          <th className="column-name wide-only">Runs on</th>
          {showOwner && <th className="column-time wide-only">Owner</th>}
          <th className="column-time numeric wide-only">Duration</th>
          <th className="column-time numeric">Started</th>
        </tr>
      </thead>
      <tbody>
        {items.map((execution) => (
          <tr key={execution.executionId}>
            <td className="column-status">
              <ExecutionStatus execution={execution} />
            </td>
            <td>
              <div className="flex-row">
                <KindIcon kind={execution.kind} />
                <Link className="row-link truncate" dir="auto" href={links.execution(execution.executionId)}>
                  {getExecutionTitle(execution)}
                </Link>
                {execution.failedIterations > 0 && <Badge tone="danger">{execution.failedIterations} failed</Badge>}
                {execution.retryOf && <Badge>retry</Badge>}
                {execution.pinned && <Pin className="muted" role="img" aria-label="Pinned" />}
              </div>
              {execution.snippet && <p className="muted truncate">{execution.snippet}</p>}
            </td>
            <td className="muted wide-only">{describeTarget(execution)}</td>
            {showOwner && <td className="muted wide-only">{execution.owner}</td>}
            <td className="muted numeric wide-only">{execution.finishedAt && formatDuration(execution.durationMs)}</td>
            <td className="muted numeric">
              <Timestamp time={execution.createdAt} />
            </td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}
