import {
  Ban,
  CircleCheck,
  CircleDashed,
  CircleHelp,
  CirclePause,
  CircleSlash,
  CircleX,
  Clock,
  LoaderCircle,
  type LucideIcon,
  OctagonAlert,
  TriangleAlert,
} from "lucide-react";
import type { ComponentProps } from "react";
import type { ExecutionInfo, Mark, Tone } from "../api/types";

const STATUS_STYLES: Record<string, [Tone, LucideIcon]> = {
  accepted: ["neutral", Clock],
  pending: ["neutral", CircleDashed],
  skipped: ["neutral", CircleSlash],
  running: ["active", LoaderCircle],
  paused: ["warning", CirclePause],
  completed: ["success", CircleCheck],
  partial: ["warning", TriangleAlert],
  success: ["success", CircleCheck],
  approved: ["success", CircleCheck],
  failed: ["danger", CircleX],
  failure: ["danger", CircleX],
  blocked: ["danger", OctagonAlert],
  canceled: ["warning", Ban],
  rejected: ["warning", Ban],
};
const WAIT_LABELS = { queue: "queued", approval: "needs approval", resume: "paused" };
const MARK_DESCRIPTIONS: Record<Mark, string> = {
  masked: "A secret was replaced with [REDACTED] before storage.",
  cut: "The value was truncated: only its start and end were stored.",
  withheld: "The strict redaction policy recorded only the size.",
  late: "The event arrived after the execution ended, and changed neither the result nor the archive.",
};

const getStatusStyle = (status: string): [Tone, LucideIcon] => STATUS_STYLES[status] ?? ["warning", CircleHelp];
export const getStatusTone = (status: string) => getStatusStyle(status)[0];

export function Badge({ tone = "neutral", ...props }: ComponentProps<"span"> & { tone?: Tone }) {
  return <span className="badge" data-tone={tone} {...props} />;
}

export function StatusIcon({ status }: { status: string }) {
  const [tone, Icon] = getStatusStyle(status);
  return <Icon className={status === "running" ? "tone-color spin" : "tone-color"} data-tone={tone} />;
}

export function StatusBadge({ status, label = status, tone }: { status: string; label?: string; tone?: Tone }) {
  return (
    <span className="badge status" data-tone={tone ?? getStatusTone(status)}>
      <StatusIcon status={status} />
      <span>{label}</span>
    </span>
  );
}

export function ExecutionStatus({ execution }: { execution: ExecutionInfo }) {
  if (execution.status === "completed" && execution.failedIterations > 0)
    return <StatusBadge status="partial" label="partly failed" />;
  const isPausing = execution.status === "running" && execution.pauseRequested;
  return (
    <StatusBadge
      status={execution.status}
      label={isPausing ? "pausing" : execution.waitingFor ? WAIT_LABELS[execution.waitingFor] : execution.status}
    />
  );
}

export function MarkBadges({ marks = [] }: { marks?: Mark[] }) {
  return marks.map((mark) => (
    <span key={mark} className="mark" title={MARK_DESCRIPTIONS[mark]}>
      {mark}
    </span>
  ));
}

/** Shows as text the descriptions that `MarkBadges` shows only as tooltips. */
export function MarkDescriptions({ marks }: { marks: Mark[] }) {
  return marks.map((mark) => (
    <p key={mark} className="muted small">
      <MarkBadges marks={[mark]} /> {MARK_DESCRIPTIONS[mark]}
    </p>
  ));
}
