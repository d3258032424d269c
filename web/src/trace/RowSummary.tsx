import {
  Box,
  CornerDownRight,
  Cpu,
  Flag,
  LoaderCircle,
  type LucideIcon,
  ShieldCheck,
  Sparkles,
  TriangleAlert,
  Wrench,
} from "lucide-react";
import { memo, type ReactNode } from "react";
import type { Row } from "../api/types";
import { formatDuration } from "../lib/format";
import { Badge, MarkBadges } from "../ui/Badge";

const ICONS: Record<Row["kind"], LucideIcon> = {
  request: CornerDownRight,
  setup: Cpu,
  tool: Wrench,
  assistant: Sparkles,
  node: Box,
  approval: ShieldCheck,
  blocker: TriangleAlert,
  terminal: Flag,
};
const PREVIEW_CHARS = 240;
const MAX_INDENT_DEPTH = 8;
const INDENT_PX = 16;

export function RowIcon({ row }: { row: Row }) {
  const isRunning = row.status === "running";
  const Icon = isRunning ? LoaderCircle : ICONS[row.kind];
  return <Icon className={isRunning ? "tone-color spin" : "tone-color"} data-tone={row.tone} />;
}

type Props = { row: Row; depth: number; children?: ReactNode };

/** The one-line summary of a row. `children` replace the preview of its body. */
export const RowSummary = memo(function RowSummary({ row, depth, children }: Props) {
  const titleOmitsStatus = row.kind === "tool" || row.kind === "node" || row.kind === "assistant";
  const showStatus = titleOmitsStatus && row.tone !== "success" && row.tone !== "active";
  return (
    <>
      <span className="row-name flex-row" style={{ paddingLeft: Math.min(depth, MAX_INDENT_DEPTH) * INDENT_PX }}>
        <RowIcon row={row} />
        <span className="row-title truncate">{row.title}</span>
        {showStatus && row.status && <Badge tone={row.tone}>{row.status}</Badge>}
        <MarkBadges marks={row.marks} />
      </span>
      {children ?? (
        <span className="row-preview truncate">
          <span>{row.body.slice(0, PREVIEW_CHARS)}</span>
        </span>
      )}
      <span className="row-time">{formatDuration(row.durationMs)}</span>
    </>
  );
});
