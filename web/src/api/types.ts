import type { components } from "./schema";

type Schemas = components["schemas"];

export type AuditEntry = Schemas["AuditEntryInfo"];
export type ChatMessage = Schemas["ChatMessage"];
export type CurrentUser = Schemas["CurrentUser"];
export type DecisionRequest = Schemas["DecisionRequest"];
export type ErrorInfo = Schemas["ErrorInfo"];
export type EventFrame = Schemas["EventFrame"];
export type Execution = Schemas["ExecutionDetail"];
export type ExecutionInfo = Schemas["ExecutionInfo"];
export type FileChange = Schemas["FileChangeInfo"];
export type Frame = Schemas["Frame"];
export type Grant = Schemas["GrantInfo"];
export type GraphNode = Schemas["GraphNode"];
export type Iteration = Schemas["IterationInfo"];
export type LogLine = Schemas["LogLine"];
export type NodeInfo = Schemas["NodeInfo"];
export type OpenApproval = Schemas["OpenApproval"];
export type Outline = Schemas["WorkflowOutline"];
export type RetryPlan = Schemas["RetryPlan"];
export type Row = Schemas["TraceRow"];
export type SessionInfo = Schemas["SessionInfo"];
export type StoredWorkflow = Schemas["StoredWorkflow"];
export type Trace = Schemas["TracePage"];
export type UsageRow = Schemas["UsageRow"];
export type WorkflowInfo = Schemas["WorkflowInfo"];

export type Mark = Row["marks"][number];
export type Status = Execution["status"];
export type Tone = Row["tone"];
