import { useMutation } from "@tanstack/react-query";
import { CircleStop, Pause, Pin, PinOff, Play, RotateCcw } from "lucide-react";
import { Link } from "wouter";
import { api, buildIdParams } from "../api/client";
import { refreshQueries, useIsOwner } from "../api/queries";
import type { Execution } from "../api/types";
import { links } from "../lib/links";
import { Button, type ButtonProps } from "../ui/Button";
import { ErrorToast } from "../ui/States";
import { RetryButton } from "./RetryButtons";
import { listUnfinishedRetries, useRetryPolling } from "./RetryList";

type ActionButtonProps = ButtonProps & { id: string; action: () => Promise<unknown> };

function ActionButton({ id, action, ...buttonProps }: ActionButtonProps) {
  const mutation = useMutation({ mutationFn: action, onSettled: () => refreshQueries("execution", id) });
  return (
    <>
      <Button disabled={mutation.isPending} onClick={() => mutation.mutate()} {...buttonProps} />
      <ErrorToast mutation={mutation} />
    </>
  );
}

type Props = Pick<ButtonProps, "variant"> & { execution: Execution; onRetried: (executionId: string) => unknown };

/** The pause, resume, cancel and retry buttons that apply to the execution's status. */
export function ExecutionControls({ execution, onRetried, variant }: Props) {
  const id = execution.executionId;
  const isNative = execution.kind === "turn" || execution.kind === "workflow";
  const isOwner = useIsOwner(execution);
  useRetryPolling(execution);
  if (execution.terminalEvidence) {
    if (!isNative || !isOwner) return null;
    const [unfinished] = listUnfinishedRetries(execution);
    const isWorkflow = execution.kind === "workflow";
    // The buttons stay mounted, since an open dialog holds the traceId of a request whose response may be lost.
    const retryProps = { variant, executionId: id, onAccepted: onRetried, alwaysShowPlan: isWorkflow };
    return (
      <>
        {unfinished && (
          <Link className="button" data-variant={variant} href={links.execution(unfinished.executionId)}>
            <RotateCcw /> Open the running {unfinished.rerunIteration ? "rerun" : "retry"}
          </Link>
        )}
        <RetryButton {...retryProps} isHidden={!!unfinished}>
          Retry
        </RetryButton>
        {isWorkflow && (
          <RetryButton {...retryProps} isHidden={!!unfinished} icon={Play} fromStart>
            Run from start
          </RetryButton>
        )}
      </>
    );
  }
  const sendSignal = (name: "pause" | "resume" | "cancel") => api.POST(`/executions/{id}/${name}`, buildIdParams(id));
  const { pauseRequested } = execution;
  const togglePause = () => sendSignal(pauseRequested ? "resume" : "pause");
  return (
    <>
      {isNative && (
        <ActionButton id={id} variant={variant} icon={pauseRequested ? Play : Pause} action={togglePause}>
          {pauseRequested ? "Resume" : "Pause"}
        </ActionButton>
      )}
      <ActionButton id={id} variant={variant} icon={CircleStop} action={() => sendSignal("cancel")}>
        Cancel
      </ActionButton>
    </>
  );
}

export function PinButton({ execution: { executionId: id, pinned } }: { execution: Execution }) {
  const togglePin = () => api.request(pinned ? "delete" : "post", "/executions/{id}/pin", buildIdParams(id));
  const title = "A pinned trace and its archives do not expire";
  return (
    <ActionButton id={id} icon={pinned ? PinOff : Pin} action={togglePin} title={title}>
      <span className="wide-label">{pinned ? "Unpin" : "Pin"}</span>
    </ActionButton>
  );
}
