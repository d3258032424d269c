import { useState } from "react";
import { useLocation } from "wouter";
import { api, generateTraceId, readBody } from "../api/client";
import type { Outline } from "../api/types";
import { links } from "../lib/links";
import { Dialog } from "../ui/Dialog";
import { WorkspaceSelect } from "../ui/WorkspaceSelect";
import { InputField, readInputs } from "./InputField";

type Props = {
  outline: Outline;
  definition: string;
  source: { workflowId: string } | { definition: string };
  beforeRun: () => unknown;
  onClose: () => void;
};

export function RunDialog({ outline, definition, source, beforeRun, onClose }: Props) {
  const [, navigate] = useLocation();
  const [workspace, setWorkspace] = useState("");
  const [traceId] = useState(generateTraceId);
  const runWorkflow = async (form: FormData) => {
    const body = { ...source, inputs: readInputs(outline.inputs, form), traceId, workspace: workspace || null };
    await beforeRun();
    const { executionId } = await readBody(api.POST("/executions", { body }));
    navigate(links.execution(executionId, { tab: "graph" }));
  };
  return (
    <Dialog title={`Run ${outline.name}`} submitLabel="Run" action={runWorkflow} onClose={onClose}>
      {"definition" in source && <p className="muted">This runs the text in the editor, which has not been saved.</p>}
      {Object.entries(outline.inputs).map(([name, schema]) => (
        <InputField key={name} name={name} schema={schema} definition={definition} />
      ))}
      <div className="field">
        Workspace
        <WorkspaceSelect value={workspace} onChange={setWorkspace} />
      </div>
    </Dialog>
  );
}
