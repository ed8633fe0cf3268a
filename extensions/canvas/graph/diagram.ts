/** The kernel's graph and results as React Flow's nodes and edges. */

import { type Edge, type Node, Position, type XYPosition } from "@xyflow/react";
import { useMemo } from "react";
import { useTrait } from "../kernel";
import { type Box, type Failure, isInput, type Link, type Outcome } from "../state";
import { type Arc, layOut, WIDTH } from "./layout";

export type BoxNode = Node<{ box: Box; outcome?: Outcome; failure?: Failure; isLit: boolean }>;
export type LinkEdge = Edge<{ link: Link; bends: XYPosition[] }>;

const HEIGHT = 62;
const NOTE_HEIGHT = 66;
const HANDLE = 12;

/** React Flow puts ids into CSS selectors, and a layer's name may hold anything. */
export const flowId = (box: string) => box.replace(/[^\w:./-]/g, (c) => `%${c.charCodeAt(0)};`);

export function useDiagram(path: string[] | undefined) {
  const graph = useTrait("graph");
  const results = useTrait("results");

  const { heights, arcs } = useMemo(() => {
    const numbers = new Map(graph.boxes.map(({ id }, index) => [id, index]));
    const hasNote = (box: Box) => box.problem || box.id === results?.failure?.box;
    return {
      heights: graph.boxes.map((box) => HEIGHT + (hasNote(box) ? NOTE_HEIGHT : 0)),
      arcs: graph.edges.map(({ source, target }) => [numbers.get(source), numbers.get(target)]),
    };
  }, [graph, results]);
  const structure = useMemo(() => JSON.stringify([heights, arcs]), [heights, arcs]);
  const layout = useMemo(
    () => layOut(...(JSON.parse(structure) as [number[], Arc[]])),
    [structure],
  );

  return useMemo(() => {
    const lit = new Set(path);
    const nodes = graph.boxes.map((box, index): BoxNode => {
      const size = { width: WIDTH, height: heights[index]! };
      const handle = { x: (WIDTH - HANDLE) / 2, width: HANDLE, height: HANDLE };
      const failure = results?.failure?.box === box.id ? results.failure : undefined;
      return {
        id: flowId(box.id),
        type: "box",
        position: layout.corners[index]!,
        data: { box, outcome: results?.layers[box.id], failure, isLit: lit.has(box.id) },
        // With sizes and handles given, nodes off screen never have to be drawn.
        ...size,
        measured: size,
        handles: [
          {
            ...handle,
            y: size.height - HANDLE / 2,
            type: "source",
            position: Position.Bottom,
          } as const,
          { ...handle, y: -HANDLE / 2, type: "target", position: Position.Top } as const,
        ].slice(0, isInput(box) ? 1 : 2),
      };
    });
    const edges = graph.edges.map((link, index): LinkEdge => ({
      id: `${flowId(link.target)}/${link.port}`,
      type: "link",
      source: flowId(link.source),
      target: flowId(link.target),
      className: lit.has(link.source) && lit.has(link.target) ? "wb-lit" : "",
      data: { link, bends: layout.bends[index]! },
    }));
    return { nodes, edges, layout };
  }, [graph, results, heights, layout, path]);
}
