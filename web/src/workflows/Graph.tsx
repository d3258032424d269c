import {
  Box,
  Braces,
  Globe,
  type LucideIcon,
  Repeat,
  ShieldCheck,
  Sparkles,
  Terminal,
  Workflow,
  Wrench,
} from "lucide-react";
import { useMemo } from "react";
import type { GraphNode } from "../api/types";
import { getStatusTone, StatusIcon } from "../ui/Badge";
import { Callout } from "../ui/States";
import { GRAPH_PADDING_PX, type GraphLayout, type LayoutNode, layOutGraph } from "./layout";

const ICONS: Record<string, LucideIcon> = {
  agent: Sparkles,
  shell: Terminal,
  http: Globe,
  tool: Wrench,
  set: Braces,
  approval: ShieldCheck,
  loop: Repeat,
  subflow: Workflow,
};

export type NodeState = { status: string; note: string };

/** `selected` is a path such as each.3.judge. A loop's body shows the states of the iteration on that path. */
type LiveState = { getNodeState: (path: string) => NodeState; selected: string; onSelect: (path: string) => void };

/** `pathPrefix` is the path of the iteration that contains these nodes, or null if no iteration is selected. */
type LevelContext = { live?: LiveState; pathPrefix: string | null };

function NodeBox({ layoutNode, live, pathPrefix }: LevelContext & { layoutNode: LayoutNode }) {
  const { node, body, x, y, width, height } = layoutNode;
  const path = pathPrefix === null ? null : pathPrefix + node.id;
  const state = path === null ? undefined : live?.getNodeState(path);
  const containsSelection = path !== null && live?.selected.startsWith(`${path}.`);
  const index = containsSelection ? live?.selected.slice(path.length + 1).split(".")[0] : undefined;
  const Icon = ICONS[node.type] ?? Box;
  const header = (
    <>
      <Icon className="muted" />
      <span className="grow">
        <strong className="truncate">{node.id}</strong>
        <span className="muted small truncate">{state?.note || node.type}</span>
      </span>
      {state && <StatusIcon status={state.status} />}
      <span className="visually-hidden">
        {[state?.status, node.needs.length && `needs ${node.needs.join(", ")}`].filter(Boolean).join(", ")}
      </span>
    </>
  );
  return (
    <div
      className="node"
      data-tone={state && getStatusTone(state.status)}
      data-loop={Boolean(body)}
      style={{ left: x, top: y, width, height }}
    >
      {live && path !== null ? (
        <button
          type="button"
          className="node-header flex-row"
          aria-pressed={live.selected === path || live.selected === `${path}.${index}`}
          onClick={() => live.onSelect(path)}
        >
          {header}
        </button>
      ) : (
        <div className="node-header flex-row">{header}</div>
      )}
      {body && (
        <div style={{ padding: GRAPH_PADDING_PX }}>
          <GraphLevel layout={body} live={live} pathPrefix={index ? `${path}.${index}.` : null} />
        </div>
      )}
    </div>
  );
}

function GraphLevel({ layout: { nodes, edges, width, height }, ...context }: LevelContext & { layout: GraphLayout }) {
  return (
    <div className="graph-level" style={{ width, height }}>
      <svg className="edges" aria-hidden="true">
        {edges.map((edge) => (
          <path key={edge} d={edge} markerEnd="url(#arrow)" />
        ))}
      </svg>
      {nodes.map((layoutNode) => (
        <NodeBox key={layoutNode.node.id} layoutNode={layoutNode} {...context} />
      ))}
    </div>
  );
}

export function Graph({ nodes, live }: { nodes: GraphNode[]; live?: LiveState }) {
  const layout = useMemo(() => layOutGraph(nodes), [nodes]);
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: needed for keyboard scrolling.
    <section className="graph" aria-label="Graph" tabIndex={0}>
      <svg className="edges" aria-hidden="true">
        <marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="5" markerHeight="5" orient="90">
          <polygon points="0,0 8,4 0,8" />
        </marker>
      </svg>
      {layout.isTooLarge && <Callout>This graph is too large to draw its edges. Its nodes are in order.</Callout>}
      <GraphLevel layout={layout} live={live} pathPrefix="" />
    </section>
  );
}
