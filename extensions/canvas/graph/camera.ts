/** Keeps what matters in sight, without taking the view from someone who has moved it. */

import { useReactFlow, useViewportStore } from "@xyflow/react";
import { useEffect, useEffectEvent, useRef } from "react";
import { useTrait } from "../kernel";
import type { BoxNode } from "./diagram";
import type { Layout } from "./layout";

const MARGIN = 24;
const SMALLEST_LEGIBLE = 0.72;
const ZOOM_OF_LONG_GRAPHS = 0.9;

export function useCamera(nodes: BoxNode[], layout: Layout) {
  const flow = useReactFlow();
  const width = useViewportStore((state) => state.width);
  const height = useViewportStore((state) => state.height);
  const isReady = flow.viewportInitialized;
  const { openings } = useTrait("status");
  const selection = useTrait("form")?.id;
  const wasMoved = useRef(false);

  /** The whole graph if that can be read, and otherwise its start. Says whether it all fits. */
  function frame(orStart: boolean): boolean {
    if (!nodes[0] || !isReady) return true;
    const all = bounds(nodes);
    const fitting = Math.min(
      (width - 2 * MARGIN) / all.width,
      (height - 2 * MARGIN) / all.height,
      1,
    );
    const fits = fitting >= SMALLEST_LEGIBLE;
    const [shown, zoom] = fits ? [all, fitting] : [bounds([nodes[0]]), ZOOM_OF_LONG_GRAPHS];
    const x = width / 2 - (shown.x + shown.width / 2) * zoom;
    if (fits || orStart) void flow.setViewport({ x, y: MARGIN - shown.y * zoom, zoom });
    return fits;
  }

  function reveal() {
    const node = nodes.find(({ data }) => data.box.id === selection);
    if (!node || !isReady) return;
    const [box, all, { x, y, zoom }] = [bounds([node]), bounds(nodes), flow.getViewport()];
    const place = (offset: number, start: number, size: number, room: number) => {
      const [near, far] = [offset + start * zoom, offset + (start + size) * zoom];
      return near >= MARGIN / 2 && far <= room - MARGIN / 2
        ? offset
        : offset + (room - near - far) / 2;
    };
    const centred = place(y, box.y, box.height, height);
    // Near either end of the graph, centring would leave half the canvas empty.
    const filled = Math.min(
      Math.max(centred, height - MARGIN - (all.y + all.height) * zoom),
      MARGIN - all.y * zoom,
    );
    void flow.setViewport({
      x: place(x, box.x, box.width, width),
      y: centred === y ? y : filled,
      zoom,
    });
  }

  function reset() {
    wasMoved.current = false;
    frame(true);
  }

  const onOpening = useEffectEvent(reset);
  const onReshape = useEffectEvent(() => (wasMoved.current || !frame(!selection)) && reveal());
  const onSelection = useEffectEvent(reveal);
  useEffect(() => void onOpening(), [openings, isReady]);
  useEffect(() => void onReshape(), [layout, width, height]);
  useEffect(() => void onSelection(), [selection]);

  return { reset, letGo: () => void (wasMoved.current = true) };
}

function bounds(nodes: BoxNode[]) {
  const least = (side: (node: BoxNode) => number) =>
    nodes.reduce((low, node) => Math.min(low, side(node)), Infinity);
  const [x, y] = [least(({ position }) => position.x), least(({ position }) => position.y)];
  const right = -least((node) => -node.position.x - node.width!);
  const bottom = -least((node) => -node.position.y - node.height!);
  return { x, y, width: right - x, height: bottom - y };
}
