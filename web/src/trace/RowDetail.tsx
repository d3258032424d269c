import { Link2 } from "lucide-react";
import { Link } from "wouter";
import type { Row } from "../api/types";
import { formatDuration, formatTime } from "../lib/format";
import { links, toAbsoluteUrl } from "../lib/links";
import { MarkDescriptions, StatusBadge } from "../ui/Badge";
import { CopyButton } from "../ui/Button";
import { CodeBlock } from "../ui/CodeBlock";
import { Markdown } from "../ui/Markdown";
import { PropertyList } from "../ui/PropertyList";

function getBodyLabel({ kind, tone }: Row): string {
  if (kind === "tool" || (kind === "node" && tone !== "danger")) return "Output";
  return kind === "approval" ? "Reason" : tone === "danger" ? "Error" : "Text";
}

export function RowDetail({ executionId, row }: { executionId: string; row: Row }) {
  const archiveLink = row.archiveRef && links.execution(executionId, { tab: "archive", ref: row.archiveRef });
  return (
    <div className="stack">
      <div className="flex-row">
        <PropertyList
          inline
          items={{
            Status: row.status && <StatusBadge status={row.status} tone={row.tone} />,
            Started: formatTime(row.startedAt),
            Duration: formatDuration(row.durationMs),
            Node: row.nodeId,
            Archive: archiveLink && <Link href={archiveLink}>Open</Link>,
          }}
        />
        <CopyButton
          icon={Link2}
          label="Copy a link to this row"
          text={toAbsoluteUrl(links.execution(executionId, { row: row.rowId }))}
        />
      </div>
      <MarkDescriptions marks={row.marks} />
      {row.input && (
        <CodeBlock label={row.kind === "tool" || row.kind === "approval" ? "Arguments" : "Input"} value={row.input} />
      )}
      {row.body &&
        (row.bodyFormat === "markdown" ? (
          <Markdown text={row.body} />
        ) : (
          <CodeBlock label={getBodyLabel(row)} value={row.body} />
        ))}
      {row.attributes && <CodeBlock label="Attributes" value={row.attributes} />}
    </div>
  );
}
