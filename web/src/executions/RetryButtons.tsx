import { useMutation } from "@tanstack/react-query";
import { RotateCcw } from "lucide-react";
import { useRef, useState } from "react";
import { api, generateTraceId, hasErrorCode, readBody } from "../api/client";
import { refreshQueries } from "../api/queries";
import type { RetryPlan, Tone } from "../api/types";
import { Badge } from "../ui/Badge";
import { Button, type ButtonProps } from "../ui/Button";
import { Dialog } from "../ui/Dialog";
import { ErrorToast } from "../ui/States";

type PlanAction = RetryPlan["steps"][number]["action"];

const PLAN_GROUPS: [PlanAction, string, Tone][] = [
  ["confirm", "Needs confirmation", "danger"],
  ["run", "Will run", "active"],
  ["continue", "Will continue", "active"],
  ["undetermined", "May run", "warning"],
  ["reuse", "Will be reused", "success"],
];
const MAX_EXPANDED_STEPS = 5;

/** The steps of a retry's plan, grouped by action. */
function PlanSteps({ plan }: { plan: RetryPlan }) {
  return PLAN_GROUPS.map(([action, title, tone]) => {
    const total = plan.counts[action] ?? 0;
    const steps = plan.steps.filter((step) => step.action === action);
    const isExpanded = action === "confirm" || (action !== "reuse" && total <= MAX_EXPANDED_STEPS);
    if (total === 0) return null;
    return (
      <details key={action} open={isExpanded}>
        <summary>
          {title} <Badge tone={tone}>{total.toLocaleString()}</Badge>
        </summary>
        <ul aria-label={title}>
          {steps.map(({ node, reason }) => (
            <li key={`${node} ${reason}`}>
              {node && <code>{node}</code>} <span className="muted">{reason}</span>
            </li>
          ))}
          {total > steps.length && <li className="muted">and {(total - steps.length).toLocaleString()} more</li>}
        </ul>
      </details>
    );
  });
}

type SendRequest = (body: { traceId: string; confirmUnknown: boolean }) => Promise<{ executionId: string }>;
type SubmitProps = ButtonProps & { onAccepted: (executionId: string) => unknown };

/** Keeps one traceId until a request is accepted, so that a click after a lost response is idempotent. */
function useSubmit(send: SendRequest, onAccepted: SubmitProps["onAccepted"]) {
  const traceId = useRef<string>(null);
  return async (confirmUnknown: boolean) => {
    traceId.current ??= generateTraceId();
    const { executionId } = await send({ traceId: traceId.current, confirmUnknown }).finally(() => {
      void refreshQueries("execution");
    });
    traceId.current = null;
    return onAccepted(executionId);
  };
}

type RerunProps = SubmitProps & { send: SendRequest; isCompleted?: boolean };

/** Reruns an iteration. Asks for confirmation before repeating a completed side effect or an unknown outcome. */
export function ConfirmedRerunButton({ send, isCompleted, onAccepted, ...buttonProps }: RerunProps) {
  const submit = useSubmit(send, onAccepted);
  const rerun = useMutation({ mutationFn: () => submit(false) });
  const [isConfirming, setConfirming] = useState(false);
  const onClick = () => (isCompleted ? setConfirming(true) : rerun.mutate());
  return (
    <>
      <Button icon={RotateCcw} disabled={rerun.isPending} onClick={onClick} {...buttonProps} />
      {isConfirming && (
        <Dialog
          title="Repeat a completed iteration?"
          submitLabel="Repeat it"
          variant="danger"
          action={async () => rerun.mutate()}
          onClose={() => setConfirming(false)}
        >
          <p>Nothing is reused, so its side effects happen again.</p>
        </Dialog>
      )}
      {hasErrorCode(rerun.error, "outcome_unknown") ? (
        <Dialog
          title="Repeat a step whose outcome is unknown?"
          submitLabel="Repeat it"
          variant="danger"
          action={() => submit(true)}
          onClose={rerun.reset}
        >
          <p>A step has no recorded result, though it may already have had its effect. Check before you repeat it.</p>
          <p className="muted">{rerun.error?.message}</p>
        </Dialog>
      ) : (
        <ErrorToast mutation={rerun} />
      )}
    </>
  );
}

type RetryProps = SubmitProps & {
  executionId: string;
  fromStart?: boolean;
  alwaysShowPlan: boolean;
  isHidden: boolean;
};

/** Shows the plan of a retry before it starts. Without `alwaysShowPlan`, only a plan that needs confirmation. */
export function RetryButton(props: RetryProps) {
  const { executionId, fromStart = false, alwaysShowPlan, isHidden, onAccepted, ...buttonProps } = props;
  const path = { id: executionId };
  const submit = useSubmit(
    (body) => readBody(api.POST("/executions/{id}/retry", { params: { path }, body: { ...body, fromStart } })),
    onAccepted,
  );
  const loadPlan = useMutation({
    mutationFn: async () => {
      const plan = await readBody(api.GET("/executions/{id}/retry-plan", { params: { path, query: { fromStart } } }));
      if (alwaysShowPlan || plan.needsConfirmation) return plan;
      await submit(false);
      return null;
    },
  });
  const plan = loadPlan.data;
  return (
    <>
      {!isHidden && (
        <Button icon={RotateCcw} disabled={loadPlan.isPending} onClick={() => loadPlan.mutate()} {...buttonProps} />
      )}
      <ErrorToast mutation={loadPlan} />
      {plan && (
        <Dialog
          title={fromStart ? "Run from the start?" : "Retry this execution?"}
          submitLabel={plan.needsConfirmation ? "Confirm and repeat" : "Start"}
          variant={plan.needsConfirmation || fromStart ? "danger" : "primary"}
          action={() => submit(plan.needsConfirmation)}
          onClose={loadPlan.reset}
        >
          {fromStart && <p>Nothing is reused, so side effects that completed happen again.</p>}
          <PlanSteps plan={plan} />
        </Dialog>
      )}
    </>
  );
}
