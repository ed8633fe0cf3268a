/**
 * Top-down positions. Dagre takes seconds for hundreds of nodes and overflows the stack for
 * thousands, so the graph is cut into stretches that are laid out alone and stacked. Stretches of
 * one shape, such as a model's repeated blocks, are laid out once.
 */

import dagre, { type Point } from "@dagrejs/dagre";

export const WIDTH = 292;
const GAP = 34;
const LONGEST_STRETCH = 60;
const MOST_REMEMBERED = 2000;

export type Arc = [source: number, target: number];

export interface Layout {
  corners: Point[];
  bends: Point[][]; // for each arc
}

/** Nodes are numbered in running order, and have these heights. */
export function layOut(heights: number[], arcs: Arc[]): Layout {
  const arriving = heights.map((): number[] => []);
  arcs.forEach(([, target], index) => arriving[target]!.push(index));
  const corners: Point[] = [];
  const bends: Point[][] = [];
  let [start, top] = [0, 0];
  for (const end of cuts(heights.length, arcs)) {
    // The last node above stands in as node 0, which lines the two stretches up.
    const near = arriving
      .slice(start, end)
      .flat()
      .filter((index) => {
        const [source] = arcs[index]!;
        return source >= start - 1 && source < end;
      });
    const local = near.map((index) => arcs[index]!.map((node) => node - start + 1) as Arc);
    const stretch = remembered(heights.slice(start, end), local);
    const left = corners.at(-1)?.x ?? 0;
    const moved = ({ x, y }: Point) => ({ x: x + left, y: y + top });
    corners.push(...stretch.corners.map(moved));
    near.forEach((index, i) => (bends[index] = stretch.bends[i]!.map(moved)));
    top = GAP + Math.max(...stretch.corners.map(({ y }, i) => y + top + heights[start + i]!));
    start = end;
  }
  const around = ([source, target]: Arc) => {
    const [from, to] = [corners[source]!, corners[target]!];
    const [x, high] = [Math.min(from.x, to.x) - GAP, from.y + heights[source]! + GAP];
    return to.y - GAP > high
      ? [
          { x, y: high },
          { x, y: to.y - GAP },
        ]
      : [];
  };
  return { corners, bends: arcs.map((arc, index) => bends[index] ?? around(arc)) };
}

/** Where stretches end: wherever only the last node's value goes on, or else where fewest do. */
function cuts(count: number, arcs: Arc[]): number[] {
  const reach = Array.from({ length: count }, (_, node) => node);
  for (const [source, target] of arcs) reach[source] = Math.max(reach[source]!, target);
  const ending = reach.map(() => 0);
  let alive = 0;
  const crossing = reach.map((last, node) => {
    ending[last]!++;
    alive += 1 - ending[node]!;
    return last > node ? alive - 1 : alive + 1; // after a dead end there is nothing to line up with
  });
  const ends = [];
  for (let start = 0; start < count; start = ends.at(-1)!) {
    const window = crossing.slice(start, start + LONGEST_STRETCH);
    const late = window.slice(LONGEST_STRETCH / 2);
    const narrowest =
      window.length < LONGEST_STRETCH ? window.length - 1 : window.lastIndexOf(Math.min(...late));
    ends.push(start + 1 + (window.includes(0) ? window.indexOf(0) : narrowest));
  }
  return ends;
}

const known = new Map<string, Layout>();

function remembered(heights: number[], arcs: Arc[]): Layout {
  const key = JSON.stringify([heights, arcs]);
  if (known.size > MOST_REMEMBERED) known.clear();
  if (!known.has(key)) known.set(key, withDagre(heights, arcs));
  return known.get(key)!;
}

function withDagre(heights: number[], arcs: Arc[]): Layout {
  const graph = new dagre.graphlib.Graph({ multigraph: true });
  graph.setGraph({ ranksep: GAP, nodesep: 28, edgesep: 16 });
  [0, ...heights].forEach((height, node) => graph.setNode(`${node}`, { width: WIDTH, height }));
  arcs.forEach(([source, target], index) =>
    graph.setEdge(`${source}`, `${target}`, {}, `${index}`),
  );
  dagre.layout(graph);
  const centres: Point[] = heights.map((_, index) => graph.node(`${index + 1}`));
  const tops = centres.map(({ y }, index) => y - heights[index]! / 2);
  const axis = (arcs.some(([source]) => source === 0) ? graph.node("0") : centres[0]).x;
  const top = Math.min(...tops);
  return {
    corners: centres.map(({ x }, index) => ({ x: x - axis, y: tops[index]! - top })),
    bends: arcs.map(([source, target], index) => {
      const points: Point[] = graph.edge(`${source}`, `${target}`, `${index}`).points;
      const inner = points.length > 3 ? points.slice(1, -1) : []; // neighbours need no detour
      return inner.map(({ x, y }) => ({ x: x - axis + WIDTH / 2, y: y - top }));
    }),
  };
}
