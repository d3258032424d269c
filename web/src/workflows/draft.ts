import { useQuery } from "@tanstack/react-query";
import { useState } from "react";
import { ApiError, api, readBody } from "../api/client";
import type { Outline } from "../api/types";
import { useDebounced } from "../lib/time";
import { useSessionDraft } from "../lib/useSessionDraft";
import type { DefinitionProblem } from "./DefinitionEditor";
/** No stored workflow can have this id. */
export const NEW_WORKFLOW_ID = "~new";

export const EXAMPLE_DEFINITION = `name: greetings
description: Greets each name, once a person agrees.
inputs:
  names: {type: array, default: [Ada, Grace]}
nodes:
  gate:
    type: approval
    message: "Greet {{ inputs.names | length }} people?"
  each:
    type: loop
    needs: [gate]
    for_each: "{{ inputs.names }}"
    nodes:
      greet: {type: set, value: "Hello, {{ item }}"}
    output: "{{ nodes.greet.value }}"
outputs:
  greetings: "{{ nodes.each.outputs }}"
`;

/**
 * The edited text and the version that it is based on. Both persist across a reload.
 * The editor reads `initial.text` only on mount, so `initial.resetCount` is its React key.
 */
export function useWorkflowDraft(id: string, savedText: string, savedVersion: number) {
  const [text, storeText, clearStored] = useSessionDraft(`workflow ${id}`, savedText);
  const [storedVersion, storeVersion] = useSessionDraft(`base version ${id}`, "");
  const [initial, setInitial] = useState({ text, resetCount: 0 });
  const baseVersion = text !== savedText && storedVersion ? Number(storedVersion) : savedVersion;
  const setText = (newText: string) => {
    storeText(newText);
    storeVersion(String(baseVersion));
  };
  const setBaseVersion = (version: number) => storeVersion(String(version));
  const discard = () => {
    setInitial({ text: savedText, resetCount: initial.resetCount + 1 });
    storeText(savedText);
  };
  return { initial, text, setText, baseVersion, setBaseVersion, discard, clearStored: clearStored };
}

const VALIDATION_DEBOUNCE_MS = 250;

async function validateDefinition(definition: string): Promise<{ outline?: Outline; problems: DefinitionProblem[] }> {
  try {
    return { outline: await readBody(api.POST("/v1/workflow-check", { body: { definition } })), problems: [] };
  } catch (error) {
    if (!(error instanceof ApiError) || error.status === 503) throw error;
    const problems = error.info.details?.problems as DefinitionProblem[] | undefined;
    return { problems: problems ?? [{ node: null, line: null, message: error.message }] };
  }
}

/** Validates `text` on the server. `outline` belongs to the most recent valid text. */
export function useValidation(text: string) {
  const debouncedText = useDebounced(text, VALIDATION_DEBOUNCE_MS);
  const result = useQuery({
    queryKey: ["check", debouncedText],
    queryFn: () => validateDefinition(debouncedText),
    gcTime: 0,
  }).data;
  const [outline, setOutline] = useState<Outline>();
  if (result?.outline && result.outline !== outline) setOutline(result.outline);
  const [problems, setProblems] = useState<DefinitionProblem[]>([]);
  if (result && result.problems !== problems) setProblems(result.problems);
  return { outline, problems, isValid: debouncedText === text && result?.outline !== undefined };
}
