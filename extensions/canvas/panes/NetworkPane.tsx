import { Button } from "../controls/Button";
import { FieldControl } from "../controls/FieldControl";
import { Option, Pause } from "../controls/Option";
import { useKernel, useTrait } from "../kernel";
import { SHORTCUTS } from "../keyboard";
import { isInput } from "../state";

export function NetworkPane() {
  const kernel = useKernel();
  const { initializers } = useTrait("catalog");
  const { boxes, parameters } = useTrait("graph");
  const { init, seed, path, python, isSaved } = useTrait("status");
  const layers = boxes.filter((box) => !isInput(box)).length;
  const redrawing = { control: "text", hint: "Changing it draws all weights afresh" } as const;
  return (
    <div>
      <h3>{path || "Network"}</h3>
      <p className="wb-hint">
        {layers.toLocaleString("en")} {layers === 1 ? "layer" : "layers"} ·{" "}
        {parameters.toLocaleString("en")} parameters{isSaved ? "" : " · not saved"}
      </p>
      <FieldControl
        field={{
          ...redrawing,
          key: "init",
          label: "initialiser",
          value: init,
          options: initializers,
          placeholder: "Xavier()",
        }}
        onCommit={(text) => kernel.order("initialise", { init: text, seed })}
      />
      <FieldControl
        field={{ ...redrawing, key: "seed", label: "seed", value: seed }}
        onCommit={(text) => kernel.order("initialise", { init, seed: text })}
      />
      <h4>Run</h4>
      <FieldControl
        field={{
          key: "python",
          label: "interpreter",
          value: python,
          control: "text",
          placeholder: "this kernel's",
          hint: "The path of a Python that has the backend",
        }}
        onCommit={(text) => kernel.order("options", { python: text })}
      />
      <Option name="unchecked" label="Send layers that have problems too" />
      <Option name="gradients" label="Find gradients" title="Of the sum of the outputs" />
      <Option name="training" label="Training mode" title="For Dropout and BatchNorm" />
      <Pause list="conditions" item="nan" label="Pause at the first NaN" />
      <Pause list="conditions" item="inf" label="Pause at the first Inf" />
      <Pause list="conditions" item="zero" label="Pause at the first all-zero layer" />
      <Button className="wb-outlined" onClick={() => kernel.order("release_gpu")}>
        Free GPU memory
      </Button>
      <h4>Keys</h4>
      {SHORTCUTS.map(([keys, meaning]) => (
        <div key={keys} className="wb-field wb-shortcut">
          <span>{keys}</span>
          {meaning}
        </div>
      ))}
    </div>
  );
}
