import { type MouseEvent, useEffect, useEffectEvent, useMemo, useRef, useState } from "react";
import { Button } from "../controls/Button";
import { useAnswer } from "../kernel";
import { type Axes, type Cell, type Patch, Sheet, type Size, type Steps } from "./geometry";
import { paint, type Scale } from "./paint";

interface Props {
  subject: { box: string; tensor: string };
  revision: number;
  shape: number[];
  axes: Axes;
  index: number[];
  scale: Scale;
  picked?: Cell;
  onPoint(cell?: Cell): void;
  onPick(cell?: Cell): void;
}

const WHOLE = { zoom: 1, x: 0, y: 0 };

/** The cells, to be dragged and zoomed. Only those on screen are fetched. */
export function Grid({
  subject,
  revision,
  shape,
  axes,
  index,
  scale,
  picked,
  onPoint,
  onPick,
}: Props) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const dragged = useRef(0);
  const [size, setSize] = useState<Size>();
  const [view, setView] = useState(WHOLE);
  const [tiles = 1, rows = 1, columns = 1] = axes.map((axis) => shape[axis ?? -1]);
  const sheet = useMemo(
    () => size && new Sheet([tiles, rows, columns], size, view),
    [tiles, rows, columns, size, view],
  );
  const question = sheet && {
    ...subject,
    question: "cells",
    axes,
    index,
    patches: sheet.visible(),
    steps: sheet.steps,
  };
  const answer = useAnswer<DataView, { patches: Patch[]; steps: Steps }>(
    "look",
    question ?? null,
    revision,
  );

  useEffect(() => {
    if (!sheet || !answer?.value) return;
    const { buffer, byteOffset, byteLength } = answer.value;
    const values = new Float64Array(buffer.slice(byteOffset, byteOffset + byteLength));
    paint(canvas.current!, sheet, { ...answer.question, values }, scale, picked);
  }, [sheet, answer, scale, picked]);

  const onWheel = useEffectEvent((event: WheelEvent) => {
    if (!sheet || !canvas.current?.closest(".wb-root:focus-within")) return;
    event.preventDefault();
    setView(sheet.zoomed(Math.exp(-event.deltaY / 250), event.offsetX, event.offsetY));
  });
  useEffect(() => {
    const element = canvas.current!;
    const observer = new ResizeObserver(() => {
      const { clientWidth: width, clientHeight: height } = element;
      setSize(width && height ? { width, height } : undefined);
    });
    observer.observe(element);
    // React's own wheel listener is passive, and so cannot keep the notebook from scrolling.
    const listener = (event: WheelEvent) => onWheel(event);
    element.addEventListener("wheel", listener);
    return () => {
      observer.disconnect();
      element.removeEventListener("wheel", listener);
    };
  }, []);

  const cellOf = ({ nativeEvent }: MouseEvent) =>
    sheet?.cellAt(nativeEvent.offsetX, nativeEvent.offsetY);
  return (
    <div className="wb-grid">
      <canvas
        ref={canvas}
        onPointerDown={({ currentTarget, pointerId }) => {
          currentTarget.setPointerCapture(pointerId);
          dragged.current = 0;
        }}
        onPointerMove={(event) => {
          if (!sheet || !event.buttons) return onPoint(cellOf(event));
          const { movementX, movementY } = event;
          dragged.current += Math.hypot(movementX, movementY);
          setView({ ...sheet.view, x: sheet.view.x - movementX, y: sheet.view.y - movementY });
        }}
        onPointerLeave={() => onPoint(undefined)}
        onClick={(event) => dragged.current < 4 && onPick(cellOf(event))}
        onDoubleClick={({ nativeEvent: { offsetX, offsetY } }) =>
          sheet && setView(sheet.zoomed(sheet.mostZoom, offsetX, offsetY))
        }
      />
      {sheet && sheet.mostZoom > 1 && (
        <div className="wb-camera">
          <Button icon="plus" title="Closer" onClick={() => setView(sheet.zoomed(2))} />
          <Button icon="minus" title="Further" onClick={() => setView(sheet.zoomed(0.5))} />
          <Button icon="fit" title="Whole tensor" onClick={() => setView(WHOLE)} />
        </div>
      )}
    </div>
  );
}
