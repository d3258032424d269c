import { QueryClient, queryOptions, useQuery } from "@tanstack/react-query";
import { api, bindPageUser, buildIdParams, computeBackoffMs, isRetryable, readBody } from "./client";
import type { CurrentUser } from "./types";

export const POLL_INTERVAL_MS = 4000;

export const queryClient = new QueryClient({
  defaultOptions: {
    // The browser's offline flag does not apply to a server on localhost.
    queries: { networkMode: "always", retry: (_, error) => isRetryable(error), retryDelay: computeBackoffMs },
    mutations: { networkMode: "always" },
  },
});

/** Refetches every active query whose key starts with `queryKey`. */
export const refreshQueries = (...queryKey: string[]) => queryClient.invalidateQueries({ queryKey });

type Page<T> = { items: T[]; nextOffset: number | null };

/** Infinite query options for offset pagination. A new item shifts the pages, so items are deduplicated by id. */
export const buildOffsetPagination = <T>(getId: (item: T) => string) => ({
  initialPageParam: 0,
  getNextPageParam: (page: Page<T>) => page.nextOffset,
  select: ({ pages }: { pages: Page<T>[] }) => [
    ...new Map(pages.flatMap((page) => page.items).map((item) => [getId(item), item])).values(),
  ],
});

export const currentUserQuery = queryOptions({
  queryKey: ["me"],
  queryFn: async () => {
    const me = await readBody(api.GET("/v1/me"));
    bindPageUser(me.name);
    return me;
  },
  staleTime: 60_000,
});

/** Returns the signed-in user. Valid only inside `RequireUser`, which waits for `currentUserQuery`. */
export const useCurrentUser = () => useQuery(currentUserQuery).data as CurrentUser;

/** False when an admin views another user's record, which only its owner can retry or rerun. */
export const useIsOwner = ({ owner }: { owner: string }) => useQuery(currentUserQuery).data?.name === owner;

export const buildExecutionQuery = (id: string) =>
  queryOptions({
    queryKey: ["execution", id],
    queryFn: () => readBody(api.GET("/executions/{id}", buildIdParams(id))),
  });

export const useExecution = (id: string, enabled = true) => useQuery({ ...buildExecutionQuery(id), enabled });

export const useSubmission = (id: string) =>
  useQuery({
    queryKey: ["submission", id],
    queryFn: () => readBody(api.GET("/executions/{id}/submission", buildIdParams(id))),
    staleTime: Number.POSITIVE_INFINITY,
  });

export const inboxQuery = queryOptions({
  queryKey: ["inbox"],
  queryFn: () => readBody(api.GET("/approvals")),
  refetchInterval: POLL_INTERVAL_MS,
});
