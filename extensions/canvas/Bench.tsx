import { useEffect, useRef, useState } from "react";
import { Toolbar } from "./controls/Toolbar";
import { Canvas } from "./graph/Canvas";
import { useKernel, useNotice, useTrait } from "./kernel";
import { useKeyboard } from "./keyboard";
import { Inspector } from "./panes/Inspector";
import { Palette } from "./panes/Palette";
import { Report } from "./panes/Report";

export function Bench() {
  const kernel = useKernel();
  const notice = useNotice();
  const { isSaved } = useTrait("status");
  const results = useTrait("results");
  const selection = useTrait("form")?.id;
  const [picked, setPicked] = useState<number>();
  const [hasFocus, setHasFocus] = useState(false);
  const root = useRef<HTMLDivElement>(null);
  const onKeyDown = useKeyboard();

  // A JupyterLab tab around the widget listens, to ask before closing unsaved work.
  useEffect(() => {
    root.current?.dispatchEvent(new CustomEvent("wb-saved", { bubbles: true, detail: isSaved }));
  }, [isSaved]);

  const finding = results?.findings[picked ?? -1];
  const lit = finding?.path.includes(selection ?? "") ? finding : undefined;
  return (
    <div
      ref={root}
      className="wb-root"
      role="application"
      aria-label="Workbench"
      tabIndex={0}
      onKeyDown={onKeyDown}
      onFocus={() => setHasFocus(true)}
      onBlur={() => setHasFocus(false)}
    >
      <Toolbar />
      <div className="wb-body">
        <Palette />
        <div className="wb-middle">
          <Canvas path={lit?.path} hasWheel={hasFocus} />
          {notice && (
            <button className="wb-notice" role="alert" onClick={() => kernel.tell("")}>
              {notice}
            </button>
          )}
          <Report lit={lit} onPick={setPicked} />
        </div>
        <Inspector />
      </div>
    </div>
  );
}
