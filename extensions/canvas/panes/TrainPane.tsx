import { useState } from "react";
import { Button } from "../controls/Button";
import { FieldControl } from "../controls/FieldControl";
import { useAnswer, useKernel, useTicks, useTrait } from "../kernel";
import { type Chart, Curves } from "../viewer/Curves";

interface Report {
  status: string;
  text: string;
  done: number;
  total: number | null;
  charts: Chart[];
  boundary: string | null;
}

const CHOICES: Record<string, string[]> = {
  loss: ["cross_entropy", "binary_cross_entropy", "mse", "mae", "huber", "kl"],
  optimizer: ["adam", "adamw", "sgd"],
};
const USUAL = { data: "spiral", lr: "0.01", epochs: "100" };
const RARE = {
  loss: "cross_entropy",
  optimizer: "adam",
  momentum: "",
  weight_decay: "",
  clip: "",
  batch_size: "",
  validation: "0.2",
};

export function TrainPane() {
  const kernel = useKernel();
  const { isTraining, revision } = useTrait("status");
  const [options, setOptions] = useState<Record<string, string>>({ ...USUAL, ...RARE });
  const [visits, setVisits] = useState(0);
  const ticks = useTicks(isTraining ? 300 : undefined);
  const report = useAnswer<Report | null>("training", {}, [ticks, isTraining, revision])?.value;
  const data = useAnswer<string[]>("training_data", {}, visits)?.value ?? [];
  const isPaused = report?.status === "paused";

  const control = (key: string) => {
    const choices = key === "data" ? data : CHOICES[key];
    return (
      <FieldControl
        key={key}
        field={{
          key,
          label: key,
          value: options[key]!,
          hint: "",
          control: choices ? "choice" : "text",
          options: choices,
        }}
        onCommit={async (text) => setOptions((old) => ({ ...old, [key]: text }))}
      />
    );
  };
  return (
    <div className="wb-train" onPointerEnter={() => setVisits(visits + 1)}>
      {!isTraining && (
        <div>
          {Object.keys(USUAL).map(control)}
          <details>
            <summary>More options</summary>
            {Object.keys(RARE).map(control)}
          </details>
        </div>
      )}
      <div className="wb-row">
        {isTraining ? (
          <>
            <progress value={report?.done} max={report?.total ?? undefined} />
            <Button
              className="wb-outlined"
              onClick={() => kernel.order("pause_training", { pause: !isPaused })}
            >
              {isPaused ? "Resume" : "Pause"}
            </Button>
            <Button className="wb-outlined" onClick={() => kernel.order("stop")}>
              Stop training
            </Button>
          </>
        ) : (
          <Button icon="run" className="wb-primary" onClick={() => kernel.order("train", options)}>
            Start training
          </Button>
        )}
      </div>
      {report && <output>{report.text}</output>}
      <div className="wb-charts">
        {report?.boundary && (
          <figure>
            <figcaption>Decision boundary</figcaption>
            <img src={report.boundary} alt="Decision boundary" />
          </figure>
        )}
        {report?.charts.map((chart) => (
          <Curves key={chart.title} chart={chart} />
        ))}
      </div>
    </div>
  );
}
