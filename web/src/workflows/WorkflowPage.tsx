import { useMutation, useQuery } from "@tanstack/react-query";
import { Activity, Play, Save, Undo2 } from "lucide-react";
import { useState } from "react";
import { Link, useLocation } from "wouter";
import { type ApiError, api, hasErrorCode, readBody } from "../api/client";
import { queryClient } from "../api/queries";
import type { StoredWorkflow } from "../api/types";
import { formatAsText } from "../lib/format";
import { links } from "../lib/links";
import { Badge } from "../ui/Badge";
import { Button } from "../ui/Button";
import { DeleteButton } from "../ui/Dialog";
import { PageHeader } from "../ui/PageHeader";
import { Callout, ErrorToast, QueryResult } from "../ui/States";
import { DefinitionEditor } from "./DefinitionEditor";
import { EXAMPLE_DEFINITION, NEW_WORKFLOW_ID, useValidation, useWorkflowDraft } from "./draft";
import { Graph } from "./Graph";
import { RunDialog } from "./RunDialog";

const buildWorkflowParams = (id: string) => ({ params: { path: { workflow_id: id } } });
const fetchWorkflow = (id: string) => readBody(api.GET("/workflows/{workflow_id}", buildWorkflowParams(id)));

/** Throws if a newer version was saved after this page loaded the workflow. */
async function assertLatestVersion({ workflowId, version }: StoredWorkflow) {
  const latest = (await fetchWorkflow(workflowId)).version;
  if (latest !== version)
    throw new Error(`Version ${latest} was saved elsewhere, and this page has version ${version}. Reload it first.`);
}

const getConflictingVersion = (error: Error | null) =>
  hasErrorCode(error, "version_conflict") ? Number((error as ApiError).info.details?.version) : undefined;

function WorkflowEditor({ stored }: { stored?: StoredWorkflow }) {
  const [, navigate] = useLocation();
  const savedText = stored ? formatAsText(stored.definition) : EXAMPLE_DEFINITION;
  const draft = useWorkflowDraft(stored?.workflowId ?? NEW_WORKFLOW_ID, savedText, stored?.version ?? 0);
  const { outline, problems, isValid } = useValidation(draft.text);
  const [isRunDialogOpen, setRunDialogOpen] = useState(false);
  const isEdited = draft.text !== savedText;

  const save = useMutation({
    mutationFn: (expectedVersion: number) => {
      const id = stored?.workflowId ?? outline?.name.replace(/[^\w-]+/g, "-") ?? "";
      const body = { definition: draft.text, expectedVersion };
      return readBody(api.PUT("/workflows/{workflow_id}", { ...buildWorkflowParams(id), body }));
    },
    onSuccess: (latest) => {
      queryClient.setQueryData(["workflow", latest.workflowId], latest);
      draft.clearStored();
      draft.setBaseVersion(latest.version);
      if (!stored) navigate(links.workflow(latest.workflowId), { replace: true });
    },
  });
  const deleteWorkflow = async (id: string) => {
    await api.DELETE("/workflows/{workflow_id}", buildWorkflowParams(id));
    draft.clearStored();
    navigate("/workflows", { replace: true });
  };

  const latestVersion = stored && (getConflictingVersion(save.error) ?? stored.version);
  const conflictingVersion = isEdited && latestVersion !== draft.baseVersion && latestVersion;
  const versionBadge =
    stored && !isEdited ? <Badge>version {stored.version}</Badge> : <Badge tone="warning">not saved</Badge>;
  return (
    <>
      <PageHeader
        title={stored?.workflowId ?? "New workflow"}
        parent={["Workflows", "/workflows"]}
        badge={versionBadge}
      >
        {stored && (
          <Link className="button" data-variant="quiet" href={links.executions({ workflowId: stored.workflowId })}>
            <Activity /> Executions
          </Link>
        )}
        {isEdited && (
          <Button icon={Undo2} variant="quiet" onClick={draft.discard}>
            Discard
          </Button>
        )}
        <Button
          icon={Save}
          disabled={!isValid || (stored && !isEdited) || save.isPending}
          onClick={() => save.mutate(draft.baseVersion)}
        >
          Save
        </Button>
        <Button icon={Play} variant="primary" disabled={!isValid} onClick={() => setRunDialogOpen(true)}>
          Run…
        </Button>
        {stored && !stored.builtIn && (
          <DeleteButton noun="workflow" action={() => deleteWorkflow(stored.workflowId)}>
            All versions will be deleted. Its executions remain, with the definitions that they ran.
          </DeleteButton>
        )}
      </PageHeader>
      {conflictingVersion ? (
        <div className="callouts">
          <Callout tone="warning" title={`Version ${conflictingVersion} was saved elsewhere`}>
            <p>
              Your edit is based on version {draft.baseVersion}, so it lacks those changes.{" "}
              <a href={location.pathname} target="_blank" rel="noopener">
                Open version {conflictingVersion} in a new tab
              </a>
              .
            </p>
            <Button disabled={!isValid || save.isPending} onClick={() => save.mutate(conflictingVersion)}>
              Replace version {conflictingVersion}
            </Button>
          </Callout>
        </div>
      ) : (
        <ErrorToast mutation={save} />
      )}
      <div className="split workflow-editor" data-stale={problems.length > 0}>
        <div className="pane">
          <DefinitionEditor
            key={draft.initial.resetCount}
            initialText={draft.initial.text}
            problems={problems}
            onChange={draft.setText}
          />
        </div>
        <div className="pane">
          {outline ? <Graph nodes={outline.graph} /> : <div className="graph" />}
          <p className="pane-footer flex-row" role="status">
            {problems.length
              ? "Fix the problems to update the graph."
              : isValid
                ? "The definition is valid."
                : "Checking…"}
          </p>
        </div>
      </div>
      {isRunDialogOpen && outline && (
        <RunDialog
          outline={outline}
          definition={draft.text}
          source={stored && !isEdited ? { workflowId: stored.workflowId } : { definition: draft.text }}
          beforeRun={() => stored && !isEdited && assertLatestVersion(stored)}
          onClose={() => setRunDialogOpen(false)}
        />
      )}
    </>
  );
}

function StoredWorkflowEditor({ id }: { id: string }) {
  // The editor reads the definition only on mount, so the query must not refetch.
  const workflow = useQuery({
    queryKey: ["workflow", id],
    queryFn: () => fetchWorkflow(id),
    staleTime: Number.POSITIVE_INFINITY,
    gcTime: 0,
  });
  return <QueryResult query={workflow}>{(stored) => <WorkflowEditor stored={stored} />}</QueryResult>;
}

export default function WorkflowPage({ id }: { id: string }) {
  return id === NEW_WORKFLOW_ID ? <WorkflowEditor /> : <StoredWorkflowEditor id={id} />;
}
