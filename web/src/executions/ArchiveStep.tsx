import type { Mark } from "../api/types";
import { formatCount, formatDuration, formatTime } from "../lib/format";
import { Badge, StatusBadge } from "../ui/Badge";
import { Card } from "../ui/Card";
import { CodeBlock } from "../ui/CodeBlock";
import { Callout } from "../ui/States";

/** A payload field, with its original size and its marks if the stored value differs from the original. */
export type WithPayload<Name extends string> = { [Key in Name]?: unknown } & {
  [Key in `${Name}_bytes`]?: number;
} & { [Key in `${Name}_marks`]?: Mark[] };

type ArchivedCall = WithPayload<"arguments" | "result"> & {
  call_id: string;
  tool_name: string;
  status: string;
  duration_ms: number | null;
  further_results?: WithPayload<"result">[];
};

export type ArchivedStep = WithPayload<"text"> & {
  sequence: number;
  timestamp: string;
  tool_calls: ArchivedCall[];
  replay_blocked: boolean;
  omitted_calls?: number;
};

export function Payload({ label, name, record }: { label: string; name: string; record: Record<string, unknown> }) {
  const marks = record[`${name}_marks`] as Mark[] | undefined;
  if (record[name] == null && !marks) return null;
  const size = marks && formatCount(record[`${name}_bytes`] as number, "byte");
  const value = marks?.includes("withheld") ? "Not recorded." : record[name];
  return <CodeBlock label={size ? `${label}, ${size}` : label} value={value} marks={marks} />;
}

function ArchiveCall({ call }: { call: ArchivedCall }) {
  return (
    <div className="stack">
      <div className="flex-row wrap">
        <strong>{call.tool_name}</strong>
        <StatusBadge status={call.status} />
        <code className="muted grow truncate">{call.call_id}</code>
        <span className="muted small">{formatDuration(call.duration_ms)}</span>
      </div>
      <Payload label="Arguments" name="arguments" record={call} />
      {[call, ...(call.further_results ?? [])].map((result, index) => (
        <Payload key={index} label={index ? "Additional result" : "Result"} name="result" record={result} />
      ))}
    </div>
  );
}

export function ArchiveStep({ step }: { step: ArchivedStep }) {
  return (
    <Card title={`Step ${step.sequence}`} action={<span className="muted small">{formatTime(step.timestamp)}</span>}>
      {step.replay_blocked && (
        <p className="muted small">
          <Badge tone="warning">replay_blocked</Badge> This step's calls and results do not match one to one, so it is
          never replayed to a model.
        </p>
      )}
      <Payload label="Text" name="text" record={step} />
      {step.tool_calls.map((call, index) => (
        <ArchiveCall key={index} call={call} />
      ))}
      {step.tool_calls.length === 0 && !step.text && <p className="muted">The model responded, and called no tool.</p>}
      {step.omitted_calls && (
        <Callout tone="warning">
          {formatCount(step.omitted_calls, "more call")} omitted for size. The JSON download includes all calls.
        </Callout>
      )}
    </Card>
  );
}
