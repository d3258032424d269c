import { keepPreviousData, useQuery } from "@tanstack/react-query";
import { ChartColumn } from "lucide-react";
import { api, readBody } from "../api/client";
import type { Tone, UsageRow } from "../api/types";
import { formatDuration, formatNumber, formatUsd } from "../lib/format";
import { useViewParams } from "../lib/links";
import { DAY_MS } from "../lib/time";
import { PageHeader } from "../ui/PageHeader";
import { resolveOption, SegmentedControl, Select } from "../ui/Select";
import { EmptyState, QueryResult } from "../ui/States";

const GROUPS = { day: "Day", user: "User", profile: "Profile" };
const PERIODS = { "30d": "Last 30 days", "7d": "Last 7 days", "90d": "Last 90 days" };
const MAX_RANKED_BARS = 8;
const ZERO_TOTALS = {
  executions: 0,
  durationMs: 0,
  failures: 0,
  inputTokens: 0,
  outputTokens: 0,
  pricedUsd: 0,
  unpricedResponses: 0,
};

type Metric = { name: string; tone: Tone; getValue: (row: UsageRow) => number; format: (row: UsageRow) => string };

function formatCost({ unpricedResponses, pricedUsd, inputTokens, outputTokens }: UsageRow): string {
  if (!inputTokens && !outputTokens) return "–";
  if (!unpricedResponses) return formatUsd(pricedUsd);
  return pricedUsd ? `at least ${formatUsd(pricedUsd)}` : "unknown";
}

const METRICS: Metric[] = [
  {
    name: "Executions",
    tone: "active",
    getValue: (row) => row.executions,
    format: (row) => formatNumber(row.executions),
  },
  { name: "Failures", tone: "danger", getValue: (row) => row.failures, format: (row) => formatNumber(row.failures) },
  {
    name: "Mean time",
    tone: "warning",
    getValue: (row) => row.meanDurationMs ?? 0,
    format: (row) => formatDuration(row.meanDurationMs),
  },
  { name: "Cost", tone: "success", getValue: (row) => row.pricedUsd, format: formatCost },
];

const createEmptyRow = (key: string): UsageRow => ({ key, ...ZERO_TOTALS, meanDurationMs: null, costUsd: null });

function sumRows(rows: UsageRow[]): UsageRow {
  const total = createEmptyRow("");
  for (const name of Object.keys(ZERO_TOTALS) as (keyof typeof ZERO_TOTALS)[]) {
    total[name] = rows.reduce((sum, row) => sum + row[name], 0);
  }
  return { ...total, meanDurationMs: total.executions ? Math.round(total.durationMs / total.executions) : null };
}

type ChartProps = { metric: Metric; rows: UsageRow[] };

function DailyChart({ metric, rows }: ChartProps) {
  const peak = rows.reduce((highest, row) => (metric.getValue(row) > metric.getValue(highest) ? row : highest));
  return (
    <div aria-hidden>
      <div className="chart-max muted small">{metric.getValue(peak) > 0 && metric.format(peak)}</div>
      <div className="bars">
        {rows.map((row) => (
          <div key={row.key} title={`${row.key}: ${metric.format(row)}`}>
            <span style={{ height: `${(100 * metric.getValue(row)) / (metric.getValue(peak) || 1)}%` }} />
          </div>
        ))}
      </div>
      <div className="axis-labels flex-row justify-between muted small">
        <span>{rows[0]?.key}</span>
        <span>{rows.at(-1)?.key}</span>
      </div>
    </div>
  );
}

function RankedChart({ metric, rows }: ChartProps) {
  const maxValue = Math.max(...rows.map(metric.getValue)) || 1;
  const ranked = rows.toSorted((a, b) => metric.getValue(b) - metric.getValue(a));
  return (
    <div className="ranked-bars small" aria-hidden>
      {ranked.slice(0, MAX_RANKED_BARS).map((row) => (
        <div key={row.key}>
          <span className="truncate">{row.key}</span>
          <i style={{ width: `${(100 * metric.getValue(row)) / maxValue}%` }} />
          <span className="muted">{metric.format(row)}</span>
        </div>
      ))}
      {ranked.length > MAX_RANKED_BARS && <p className="muted">and {ranked.length - MAX_RANKED_BARS} more</p>}
    </div>
  );
}

export default function UsagePage() {
  const [view, updateView] = useViewParams();
  const groupBy = resolveOption(GROUPS, view.by);
  const period = resolveOption(PERIODS, view.period);
  const dayCount = Number.parseInt(period, 10);
  const days = Array.from({ length: dayCount }, (_, index) =>
    new Date(Date.now() - (dayCount - 1 - index) * DAY_MS).toISOString().slice(0, 10),
  );
  const report = useQuery({
    queryKey: ["usage", groupBy, days[0]],
    queryFn: () => readBody(api.GET("/usage", { params: { query: { by: groupBy, since: days[0] } } })),
    placeholderData: keepPreviousData,
  });
  return (
    <>
      <PageHeader title="Usage" />
      <div className="toolbar flex-row wrap">
        <SegmentedControl label="Group by" options={GROUPS} value={groupBy} onChange={(by) => updateView({ by })} />
        <Select label="Period" options={PERIODS} value={period} onChange={(period) => updateView({ period })} />
      </div>
      {/* biome-ignore lint/a11y/noNoninteractiveTabindex: needed for keyboard scrolling. */}
      <div className="scroll" tabIndex={0}>
        <QueryResult query={report}>
          {({ by: groupBy, items }) => {
            if (items.length === 0) {
              return (
                <EmptyState icon={ChartColumn} title="No executions in this period">
                  <p>Choose a longer period, or start a chat.</p>
                </EmptyState>
              );
            }
            const getDayRow = (day: string) => items.find((row) => row.key === day) ?? createEmptyRow(day);
            const rows = groupBy === "day" ? days.map(getDayRow) : items;
            // The charts are aria-hidden, because the table has the same values.
            const Chart = groupBy === "day" ? DailyChart : RankedChart;
            return (
              <>
                <div className="charts">
                  {METRICS.map((metric) => (
                    <section key={metric.name} className="chart" aria-label={metric.name} data-tone={metric.tone}>
                      <h2 className="label">{metric.name}</h2>
                      <strong>{metric.format(sumRows(rows))}</strong>
                      <Chart metric={metric} rows={rows} />
                    </section>
                  ))}
                </div>
                <table className="table usage">
                  <thead>
                    <tr>
                      <th>{GROUPS[groupBy]}</th>
                      {METRICS.map(({ name }) => (
                        <th key={name} className="numeric">
                          {name}
                        </th>
                      ))}
                      <th className="numeric wide-only">Tokens in</th>
                      <th className="numeric wide-only">Tokens out</th>
                    </tr>
                  </thead>
                  <tbody>
                    {(groupBy === "day" ? items.toReversed() : items).map((row) => (
                      <tr key={row.key}>
                        <td>{row.key}</td>
                        {METRICS.map(({ name, format }) => (
                          <td key={name} className="numeric">
                            {format(row)}
                          </td>
                        ))}
                        <td className="numeric wide-only">{formatNumber(row.inputTokens)}</td>
                        <td className="numeric wide-only">{formatNumber(row.outputTokens)}</td>
                      </tr>
                    ))}
                  </tbody>
                </table>
              </>
            );
          }}
        </QueryResult>
      </div>
    </>
  );
}
