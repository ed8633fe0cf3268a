import { useState } from "react";
import { useTrait } from "../kernel";
import type { Failure } from "../state";
import { Viewer } from "../viewer/Viewer";
import { LayerPane } from "./LayerPane";
import { NetworkPane } from "./NetworkPane";
import { TrainPane } from "./TrainPane";

const TABS = { layer: "Layer", values: "Values", train: "Train", network: "Network" };

export function Inspector() {
  const form = useTrait("form");
  const { boxes } = useTrait("graph");
  const { automatic, isRunning, isStale } = useTrait("status");
  const results = useTrait("results");
  const failure = isStale || results?.status === "cancelled" ? null : results?.failure;
  const [tab, setTab] = useState("layer");

  // A new layer wants its arguments filled in, and a run that was asked for wants to be looked at.
  const [seen, setSeen] = useState({ count: boxes.length, isRunning });
  if (seen.count !== boxes.length || seen.isRunning !== isRunning) {
    setSeen({ count: boxes.length, isRunning });
    if (boxes.length > seen.count) setTab("layer");
    else if (seen.isRunning && !isRunning && !automatic) setTab("values");
  }

  const none = <p className="wb-hint">Select a layer on the canvas.</p>;
  return (
    <div className="wb-inspector" data-showing={tab}>
      <div className="wb-tabs" role="tablist">
        {Object.entries(TABS).map(([name, label]) => (
          <button
            key={name}
            role="tab"
            data-tab={name}
            aria-selected={name === tab}
            onClick={() => setTab(name)}
          >
            {label}
          </button>
        ))}
      </div>
      <div className="wb-pane wb-pane-layer">
        {form ? <LayerPane key={form.id} form={form} /> : none}
      </div>
      <div className="wb-pane wb-pane-train">
        <TrainPane />
      </div>
      <div className="wb-pane wb-pane-network">
        <NetworkPane />
      </div>
      <div className="wb-pane wb-pane-values">
        {form ? (
          failure?.box === form.id ? (
            <FailurePane failure={failure} />
          ) : (
            <Viewer form={form} />
          )
        ) : (
          none
        )}
      </div>
    </div>
  );
}

function FailurePane({ failure: { message, stderr, traceback } }: { failure: Failure }) {
  return (
    <div className="wb-failure">
      <p className="wb-problem">{message}</p>
      {Object.entries({ stderr, "Python stack": traceback }).map(
        ([title, text]) =>
          text && (
            <section key={title}>
              <h4>{title}</h4>
              <pre>{text}</pre>
            </section>
          ),
      )}
    </div>
  );
}
