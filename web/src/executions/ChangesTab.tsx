import { useQuery } from "@tanstack/react-query";
import { api, buildIdParams, readBody } from "../api/client";
import type { FileChange, Tone } from "../api/types";
import { escapeInvisible, formatCount, formatNumber } from "../lib/format";
import { type FilePatch, parsePatch } from "../lib/patch";
import type { TraceProps } from "../trace/feed";
import { Badge, MarkDescriptions } from "../ui/Badge";
import { Callout, QueryResult } from "../ui/States";

const TONES: Record<string, Tone> = { added: "success", deleted: "danger", removed: "danger", renamed: "active" };
const MAX_EXPANDED_FILES = 20;

function LineCounts({ added, removed }: Pick<FileChange, "added" | "removed">) {
  if (added === null) return <span className="line-counts muted small">binary</span>;
  return (
    <span className="line-counts small">
      <span data-tone="success">+{added}</span> <span data-tone="danger">−{removed}</span>
    </span>
  );
}

function ChangedFiles({ changes, unlisted }: { changes: FileChange[]; unlisted: number }) {
  const sumLines = (side: "added" | "removed") => changes.reduce((sum, change) => sum + (change[side] ?? 0), 0);
  return (
    <details className="patch" open={changes.length <= MAX_EXPANDED_FILES}>
      <summary>
        {formatCount(changes.length + unlisted, "file")} changed
        {unlisted ? (
          `; ${formatNumber(changes.length)} are listed`
        ) : (
          <LineCounts added={sumLines("added")} removed={sumLines("removed")} />
        )}
      </summary>
      <ul aria-label="Files" className="changed-files">
        {changes.map(({ path, oldPath, status, added, removed }, index) => (
          <li key={index}>
            <Badge tone={TONES[status]}>{status}</Badge>
            <code>{escapeInvisible(oldPath ? `${oldPath} → ${path}` : path)}</code>
            <LineCounts added={added} removed={removed} />
          </li>
        ))}
      </ul>
    </details>
  );
}

function FileDiff({ title, lines }: FilePatch) {
  if (lines.length === 0) return null;
  return (
    <details className="patch" open>
      <summary>
        <code>{escapeInvisible(title)}</code>
      </summary>
      <pre>
        {lines.map(({ kind, text, before, after }, index) => (
          <div key={index} data-kind={kind} data-tone={TONES[kind]} data-before={before} data-after={after}>
            <span>{escapeInvisible(text.replace(/\r$/, ""))}</span>
          </div>
        ))}
      </pre>
    </details>
  );
}

export function ChangesTab({ execution: { executionId } }: TraceProps) {
  const diff = useQuery({
    queryKey: ["diff", executionId],
    queryFn: () => readBody(api.GET("/executions/{id}/diff", buildIdParams(executionId))),
  });
  return (
    <div className="page">
      <QueryResult query={diff}>
        {({ changes, unlisted, patch, marks, traceStatus }) => (
          <div className="stack">
            <ChangedFiles changes={changes ?? []} unlisted={unlisted} />
            <MarkDescriptions marks={marks} />
            {traceStatus === "expired" && <Callout tone="warning">The patch has expired with the trace.</Callout>}
            {parsePatch(patch ?? "", marks.includes("cut")).map((file, index) => (
              <FileDiff key={index} {...file} />
            ))}
          </div>
        )}
      </QueryResult>
    </div>
  );
}
