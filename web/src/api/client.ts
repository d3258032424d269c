import createClient from "openapi-fetch";
import { Store } from "../lib/store";
import type { paths } from "./schema";
import type { ErrorInfo } from "./types";

export class ApiError extends Error {
  constructor(
    readonly status: number,
    readonly info: ErrorInfo,
  ) {
    super(info.message);
  }
}

export const offlineStore = new Store(false);
export const signedOutStore = new Store(false);

export const hasErrorCode = (error: unknown, code: string) => error instanceof ApiError && error.info.code === code;

export const isNotFound = (error: unknown) => error instanceof ApiError && error.status === 404;

/** Whether the same request may succeed later: true for a network error or status 503. */
export const isRetryable = (error: unknown) => !(error instanceof ApiError) || error.status === 503;

export const computeBackoffMs = (failureCount: number) =>
  Math.min(250 * 2 ** failureCount, 3000) * (0.75 + Math.random() / 2);

let pageUser: string | undefined;

/** Binds the page to its first user. The server then rejects its requests if another user signs in in any tab. */
export function bindPageUser(name: string) {
  pageUser ??= name;
}

async function sendRequest(request: Request): Promise<Response> {
  if (pageUser) request.headers.set("Wakeline-User", encodeURIComponent(pageUser));
  const response = await fetch(request).catch(() => request.signal.throwIfAborted());
  // A 5xx response that is not JSON comes from a proxy whose upstream server is down.
  const isReachable =
    response && (response.status < 500 || response.headers.get("content-type") === "application/json");
  offlineStore.set(!isReachable);
  if (!isReachable) throw new Error("The server did not respond. Check that it is running, and try again.");
  if (response.ok) return Object.assign(response, { json: async () => parseJsonLossless(await response.text()) });
  const body: { error?: ErrorInfo } = await response.json().catch(() => ({}));
  if (body.error?.code === "user_changed") location.reload();
  else if (response.status === 401) signedOutStore.set(true);
  const fallbackInfo = { code: "refused", message: `Request rejected with HTTP ${response.status}.`, details: null };
  throw new ApiError(response.status, body.error ?? fallbackInfo);
}

export const api = createClient<paths>({ fetch: sendRequest });

/** Returns the parsed response body. An error response rejects with `ApiError`. */
export async function readBody<T>(request: Promise<{ data?: T }>): Promise<T> {
  return (await request).data as T;
}

export const buildIdParams = (id: string) => ({ params: { path: { id } } });

/** Generates a traceId, which makes a request idempotent. `crypto.randomUUID` is unavailable on plain HTTP. */
export const generateTraceId = () =>
  `trc_${Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => byte.toString(16).padStart(2, "0")).join("")}`;

type JsonWithRawJson = typeof JSON & { rawJSON?: (text: string) => unknown };

/** Like `JSON.parse`, but an unsafe integer becomes a raw JSON value, which serializes with its exact digits. */
export function parseJsonLossless(text: string): unknown {
  const { rawJSON } = JSON as JsonWithRawJson;
  if (!rawJSON || !/(^|[\s:,[])-?\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source = "" } = {} as { source?: string }) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? rawJSON(source) : value,
  );
}
