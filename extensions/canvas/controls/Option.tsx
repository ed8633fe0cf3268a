import { useKernel, useTrait } from "../kernel";

interface CheckProps {
  label: string;
  title?: string;
  checked: boolean;
  onChange(): void;
}

export function Check({ label, title, checked, onChange }: CheckProps) {
  return (
    <label className="wb-check" title={title}>
      <input type="checkbox" checked={checked} onChange={onChange} />
      {label}
    </label>
  );
}

interface OptionProps {
  name: "automatic" | "training" | "gradients" | "unchecked";
  label: string;
  title?: string;
}

export function Option({ name, ...rest }: OptionProps) {
  const kernel = useKernel();
  const checked = useTrait("status")[name];
  const toggle = () => kernel.order("options", { [name]: !checked });
  return <Check checked={checked} onChange={toggle} {...rest} />;
}

/** It appears only if an input has data of its own, such as an uploaded file. */
export function SaveInputs() {
  const kernel = useKernel();
  const { savesInputs } = useTrait("status");
  if (savesInputs === null) return null;
  return (
    <Check
      label="Save the input data in the file"
      title="Whoever gets the .net.json file then gets this data too"
      checked={savesInputs}
      onChange={() => kernel.order("save_inputs", { is_saved: !savesInputs })}
    />
  );
}

export function PauseAt({ symptom, label }: { symptom: string; label: string }) {
  const kernel = useKernel();
  const { conditions } = useTrait("status");
  const isOn = conditions.includes(symptom);
  const toggled = isOn ? conditions.filter((other) => other !== symptom) : [...conditions, symptom];
  const toggle = () => kernel.order("options", { conditions: toggled });
  return <Check label={label} checked={isOn} onChange={toggle} />;
}
