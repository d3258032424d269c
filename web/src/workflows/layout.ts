import { graphlib, layout } from "@dagrejs/dagre";
import type { GraphNode } from "../api/types";

type Point = { x: number; y: number };
type Size = { width: number; height: number };

export type LayoutNode = Point & Size & { node: GraphNode; body: GraphLayout | null };
export type GraphLayout = Size & { nodes: LayoutNode[]; edges: string[]; isTooLarge: boolean };

const NODE_SIZE = { width: 188, height: 52 };
const RANK_GAP = 36;
export const GRAPH_PADDING_PX = 14;
// The limit on nodes plus edges: routing time grows much faster than the graph size.
const MAX_ROUTED_ELEMENTS = 600;
const GRID_COLUMNS = 4;

function buildCurvePath([first, ...remaining]: Point[]): string {
  let from = first as Point;
  let path = `M${from.x},${from.y}`;
  for (const to of remaining) {
    const middle = (from.y + to.y) / 2;
    path += `C${from.x},${middle} ${to.x},${middle} ${to.x},${to.y}`;
    from = to;
  }
  return path;
}

function measureNode(node: GraphNode): LayoutNode {
  const body = node.nodes.length ? layOutGraph(node.nodes) : null;
  const size = body
    ? { width: body.width + 2 * GRAPH_PADDING_PX, height: NODE_SIZE.height + body.height + 2 * GRAPH_PADDING_PX }
    : NODE_SIZE;
  return { node, body, x: 0, y: 0, ...size };
}

function layOutWithEdges(nodes: LayoutNode[], needs: [string, string][]): string[] {
  const byId = new Map(nodes.map((layoutNode) => [layoutNode.node.id, layoutNode]));
  const graph = new graphlib.Graph().setGraph({ nodesep: 20, ranksep: RANK_GAP });
  // dagre stores nodes in a plain object, where an id such as "constructor" would collide.
  const toKey = (id: string) => `#${id}`;
  for (const { node, width, height } of nodes) graph.setNode(toKey(node.id), { width, height });
  for (const [from, to] of needs) graph.setEdge(toKey(from), toKey(to), {});
  layout(graph);
  for (const layoutNode of nodes) {
    const { x, y } = graph.node(toKey(layoutNode.node.id));
    Object.assign(layoutNode, { x: x - layoutNode.width / 2, y: y - layoutNode.height / 2 });
  }
  return needs.map(([from, to]) => {
    const [source, target] = [byId.get(from), byId.get(to)] as [LayoutNode, LayoutNode];
    const bends: Point[] = graph.edge(toKey(from), toKey(to)).points.slice(1, -1);
    const start = { x: source.x + source.width / 2, y: source.y + source.height };
    return buildCurvePath([start, ...(bends.length > 1 ? bends : []), { x: target.x + target.width / 2, y: target.y }]);
  });
}

function layOutAsGrid(nodes: LayoutNode[]) {
  let [x, y, bottom] = [0, 0, 0];
  nodes.forEach((layoutNode, index) => {
    if (index && index % GRID_COLUMNS === 0) [x, y] = [0, bottom + GRAPH_PADDING_PX];
    Object.assign(layoutNode, { x, y });
    x += layoutNode.width + GRAPH_PADDING_PX;
    bottom = Math.max(bottom, y + layoutNode.height);
  });
}

/** Lays out nodes from top to bottom, with each loop's body inside its box. */
export function layOutGraph(graph: GraphNode[]): GraphLayout {
  const nodes = graph.map(measureNode);
  const ids = new Set(graph.map(({ id }) => id));
  const needs = graph.flatMap(({ id, needs }) =>
    needs.filter((need) => ids.has(need)).map((need): [string, string] => [need, id]),
  );
  const isTooLarge = nodes.length + needs.length > MAX_ROUTED_ELEMENTS;
  if (isTooLarge) layOutAsGrid(nodes);
  const edges = isTooLarge ? [] : layOutWithEdges(nodes, needs);
  const width = Math.max(0, ...nodes.map(({ x, width }) => x + width));
  const height = Math.max(0, ...nodes.map(({ y, height }) => y + height));
  return { nodes, edges, width, height, isTooLarge };
}
