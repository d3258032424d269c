import { useEffect, useState } from "react";

/** Returns the current time, updated every `intervalMs`. With null it is not updated. */
export function useNow(intervalMs: number | null): number {
  const [now, setNow] = useState(Date.now);
  useEffect(() => {
    if (intervalMs === null) return;
    const timer = setInterval(() => setNow(Date.now()), intervalMs);
    return () => clearInterval(timer);
  }, [intervalMs]);
  return now;
}

export function useDebounced<T>(value: T, ms: number): T {
  const [debounced, setDebounced] = useState(value);
  useEffect(() => {
    const timer = setTimeout(() => setDebounced(value), ms);
    return () => clearTimeout(timer);
  }, [value, ms]);
  return debounced;
}

export const sleep = (ms: number) => new Promise((resolve) => setTimeout(resolve, ms));

/** Returns a function that schedules `callback`. Runs never overlap, and are at least `delayMs` apart. */
export function throttle(callback: () => unknown, delayMs: number): () => void {
  let isRequested = false;
  let isRunning = false;
  return async () => {
    isRequested = true;
    if (isRunning) return;
    isRunning = true;
    while (isRequested) {
      isRequested = false;
      await callback();
      await sleep(delayMs);
    }
    isRunning = false;
  };
}

export const DAY_MS = 86_400_000;

export const PERIODS = {
  "": "Any time",
  "1h": "Last hour",
  "24h": "Last 24 hours",
  "168h": "Last 7 days",
  "720h": "Last 30 days",
};

export const getPeriodStart = (period: keyof typeof PERIODS) =>
  period ? new Date(Date.now() - Number.parseInt(period, 10) * 3_600_000).toISOString() : null;
