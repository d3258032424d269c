import { useSearchParams } from "wouter";

type Params = Record<string, string | null | undefined>;

export const BASE_PATH = "/app";

function buildQueryString(params: Params): string {
  const entries = Object.entries(params).filter((entry): entry is [string, string] => Boolean(entry[1]));
  return entries.length ? `?${new URLSearchParams(entries)}` : "";
}

export const links = {
  session: (id: string) => `/chat/${encodeURIComponent(id)}`,
  executions: (filters: Params = {}) => `/executions${buildQueryString(filters)}`,
  execution: (id: string, view: Params = {}) => `/executions/${encodeURIComponent(id)}${buildQueryString(view)}`,
  workflow: (id: string) => `/workflows/${encodeURIComponent(id)}`,
};

export const toAbsoluteUrl = (link: string) => `${location.origin}${BASE_PATH}${link}`;

/** Reads and updates view state in the URL's query string, so that a link or a reload restores it. */
export function useViewParams() {
  const [params, setParams] = useSearchParams();
  const view: Record<string, string | undefined> = Object.fromEntries(params);
  const updateView = (changes: Params) =>
    setParams((current) => new URLSearchParams(buildQueryString({ ...Object.fromEntries(current), ...changes })), {
      replace: true,
    });
  return [view, updateView] as const;
}
