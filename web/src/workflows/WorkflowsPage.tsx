import { useInfiniteQuery } from "@tanstack/react-query";
import { Plus, Workflow } from "lucide-react";
import { Link } from "wouter";
import { api, readBody } from "../api/client";
import { buildOffsetPagination } from "../api/queries";
import type { WorkflowInfo } from "../api/types";
import { links } from "../lib/links";
import { PageHeader } from "../ui/PageHeader";
import { Timestamp } from "../ui/PropertyList";
import { EmptyState, LoadMoreButton, QueryResult } from "../ui/States";
import { NEW_WORKFLOW_ID } from "./draft";

export function WorkflowsPage() {
  const workflows = useInfiniteQuery({
    queryKey: ["workflows"],
    queryFn: ({ pageParam }) => readBody(api.GET("/workflows", { params: { query: { offset: pageParam } } })),
    ...buildOffsetPagination((workflow: WorkflowInfo) => workflow.workflowId),
  });
  return (
    <>
      <PageHeader title="Workflows">
        <Link className="button" data-variant="primary" href={links.workflow(NEW_WORKFLOW_ID)}>
          <Plus /> New workflow
        </Link>
      </PageHeader>
      <div className="scroll">
        <QueryResult query={workflows}>
          {(items) =>
            items.length === 0 ? (
              <EmptyState icon={Workflow} title="No workflows yet">
                <p>
                  A workflow connects agents, commands and approvals in a graph, and runs them over a batch.{" "}
                  <Link href={links.workflow(NEW_WORKFLOW_ID)}>Start from an example</Link>.
                </p>
              </EmptyState>
            ) : (
              <table className="table">
                <thead>
                  <tr>
                    <th className="column-name">Workflow</th>
                    <th className="wide-only">Description</th>
                    <th className="column-time numeric">Version</th>
                    <th className="column-time numeric">Saved</th>
                  </tr>
                </thead>
                <tbody>
                  {items.map(({ workflowId, description, version, updatedAt }) => (
                    <tr key={workflowId}>
                      <td>
                        <Link className="row-link" href={links.workflow(workflowId)}>
                          {workflowId}
                        </Link>
                      </td>
                      <td className="muted wide-only">{description}</td>
                      <td className="muted numeric">{version}</td>
                      <td className="muted numeric">
                        <Timestamp time={updatedAt} />
                      </td>
                    </tr>
                  ))}
                </tbody>
              </table>
            )
          }
        </QueryResult>
        <LoadMoreButton query={workflows} />
      </div>
    </>
  );
}
