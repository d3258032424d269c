import { useMutation } from "@tanstack/react-query";
import { Check, ShieldAlert, X } from "lucide-react";
import { useState } from "react";
import { api, buildIdParams } from "../api/client";
import { refreshQueries } from "../api/queries";
import type { DecisionRequest, Execution, OpenApproval } from "../api/types";
import { escapeInvisible, formatAsText } from "../lib/format";
import { Store, useStore } from "../lib/store";
import { Button } from "../ui/Button";
import { CodeBlock } from "../ui/CodeBlock";
import { Timestamp } from "../ui/PropertyList";
import { Callout, ErrorToast } from "../ui/States";

/** The error of the last decision. It outlives the request's card, which is removed when the request closes. */
const decisionErrorStore = new Store<Error | null>(null);

export function DecisionErrorToast() {
  return <ErrorToast mutation={{ error: useStore(decisionErrorStore), reset: () => decisionErrorStore.set(null) }} />;
}

const listArguments = (value: unknown): [string, unknown][] =>
  value && typeof value === "object" && !Array.isArray(value) ? Object.entries(value) : [["arguments", value]];

/** Shows each argument in full, with invisible characters escaped. */
export function CallArguments({ value }: { value: unknown }) {
  return listArguments(value).map(([name, argument]) => (
    <CodeBlock key={name} label={escapeInvisible(name)} value={escapeInvisible(formatAsText(argument))} expanded />
  ));
}

export function ApprovalCard({ executionId, request }: { executionId: string; request: OpenApproval }) {
  const { tool, nodeId, grant } = request;
  const subject = escapeInvisible(nodeId ? (tool === "approval" ? nodeId : `${tool} in ${nodeId}`) : tool);
  const [reason, setReason] = useState("");
  const { mutate, isPending } = useMutation({
    mutationFn: (decision: Pick<DecisionRequest, "decision" | "scope">) => {
      const body = { requestId: request.requestId, reason: reason || null, ...decision };
      return api.POST("/executions/{id}/approve", { ...buildIdParams(executionId), body });
    },
    onMutate: () => decisionErrorStore.set(null),
    onError: (error) => decisionErrorStore.set(new Error(`Your decision on ${subject} failed. ${error.message}`)),
    onSettled: () => Promise.all([refreshQueries("execution", executionId), refreshQueries("inbox")]),
  });
  return (
    <fieldset
      className="approval stack"
      data-tone="warning"
      aria-label={`Approval for ${subject}`}
      disabled={isPending}
    >
      <div className="flex-row wrap">
        <ShieldAlert className="tone-color" />
        <strong className="grow">
          <code>{subject}</code> needs your approval
        </strong>
        <span className="muted small">
          Expires <Timestamp time={request.expiresAt} />
        </span>
      </div>
      <CallArguments value={request.arguments} />
      {grant?.kind === "credentials" && (
        <Callout tone="warning">
          This call gives the model the contents of credentials files:{" "}
          {escapeInvisible((grant.arguments as { paths: string[] }).paths.join(", "))}
        </Callout>
      )}
      <div className="flex-row wrap">
        <Button icon={Check} variant="primary" onClick={() => mutate({ decision: "approved" })}>
          Approve
        </Button>
        {request.sessionScope && (
          <Button onClick={() => mutate({ decision: "approved", scope: "session" })}>Approve for this session</Button>
        )}
        <Button icon={X} onClick={() => mutate({ decision: "rejected" })}>
          Reject
        </Button>
        <input
          className="grow"
          aria-label="Reason"
          placeholder="Reason (optional)"
          value={reason}
          onChange={(event) => setReason(event.target.value)}
        />
      </div>
      {request.sessionScope && grant && (
        <p className="muted small">“Approve for this session” covers {escapeInvisible(grant.description)}.</p>
      )}
    </fieldset>
  );
}

export function ApprovalList({ execution }: { execution: Execution }) {
  return execution.approvals.map((request) => (
    <ApprovalCard key={request.requestId} executionId={execution.executionId} request={request} />
  ));
}
