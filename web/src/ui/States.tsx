import type { UseQueryResult } from "@tanstack/react-query";
import { CircleAlert, Info, LoaderCircle, type LucideIcon, SearchX, TriangleAlert, X } from "lucide-react";
import { Component, type ReactNode } from "react";
import { isNotFound } from "../api/client";
import type { ErrorInfo } from "../api/types";
import { Button, IconButton } from "./Button";

const ICONS = { neutral: Info, warning: TriangleAlert, danger: CircleAlert };

type CalloutProps = { tone?: keyof typeof ICONS; title?: ReactNode; children?: ReactNode };

export function Callout({ tone = "neutral", title, children }: CalloutProps) {
  const Icon = ICONS[tone];
  return (
    <div className="callout" data-tone={tone} role={tone === "danger" ? "alert" : "status"}>
      <Icon className="tone-color" />
      <div>
        {title && <strong>{title}</strong>}
        {children}
      </div>
    </div>
  );
}

export function ExecutionError({ error }: { error: ErrorInfo | null }) {
  if (!error) return null;
  return (
    <Callout tone={error.code === "canceled" ? "warning" : "danger"} title={<code>{error.code}</code>}>
      <span className="pre-wrap">{error.message}</span>
    </Callout>
  );
}

export const ApiErrorMessage = ({ error }: { error: Error | null }) =>
  error && <Callout tone="danger">{error.message}</Callout>;

export function EmptyState({ icon: Icon, title, children }: { icon: LucideIcon; title: string; children: ReactNode }) {
  return (
    <div className="empty-state">
      <Icon />
      <h2>{title}</h2>
      {children}
    </div>
  );
}

export function Loading() {
  return (
    <p className="loading flex-row" role="status">
      <LoaderCircle className="spin" /> Loading…
    </p>
  );
}

type QueryResultProps<T> = {
  query: Pick<UseQueryResult<T>, "data" | "error"> & { refetch: () => unknown };
  children: (value: T) => ReactNode;
};

/** Renders a query's data, error or spinner. An error hides cached data, which may have expired or been deleted. */
export function QueryResult<T>({ query: { data, error, refetch }, children }: QueryResultProps<T>) {
  if (!error) return data === undefined ? <Loading /> : children(data);
  const notFound = isNotFound(error);
  return (
    <EmptyState icon={notFound ? SearchX : CircleAlert} title={notFound ? "Not found" : "Failed to load"}>
      <p>{error.message}</p>
      <Button onClick={() => refetch()}>Try again</Button>
    </EmptyState>
  );
}

type LoadMoreProps = { query: { hasNextPage: boolean; isFetchingNextPage: boolean; fetchNextPage: () => unknown } };

export function LoadMoreButton({ query }: LoadMoreProps) {
  if (!query.hasNextPage) return null;
  return (
    <div className="load-more">
      <Button disabled={query.isFetchingNextPage} onClick={() => query.fetchNextPage()}>
        Show more
      </Button>
    </div>
  );
}

/** Shows the error of `mutation` in a corner of the page until it is dismissed. */
export function ErrorToast({ mutation }: { mutation: { error: Error | null; reset: () => void } }) {
  if (!mutation.error) return null;
  return (
    <div className="toast">
      <ApiErrorMessage error={mutation.error} />
      <IconButton icon={X} label="Dismiss" onClick={mutation.reset} />
    </div>
  );
}

/** Renders `fallback` if a child throws. */
export class ErrorBoundary extends Component<{ fallback: ReactNode; children: ReactNode }> {
  state = { hasError: false };

  static getDerivedStateFromError = () => ({ hasError: true });

  render() {
    return this.state.hasError ? this.props.fallback : this.props.children;
  }
}
