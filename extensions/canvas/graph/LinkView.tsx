import { BaseEdge, type EdgeProps } from "@xyflow/react";
import type { LinkEdge } from "./diagram";

/** A curve through the layout's bends, which is vertical at each of them. */
export function LinkView({ sourceX, sourceY, targetX, targetY, data }: EdgeProps<LinkEdge>) {
  let from = { x: sourceX, y: sourceY };
  let path = `M${from.x},${from.y}`;
  for (const to of [...(data?.bends ?? []), { x: targetX, y: targetY }]) {
    const pull = Math.abs(to.y - from.y) / 2;
    path += `C${from.x},${from.y + pull} ${to.x},${to.y - pull} ${to.x},${to.y}`;
    from = to;
  }
  return <BaseEdge path={path} interactionWidth={36} />;
}
