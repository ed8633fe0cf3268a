import { useKernel, useTrait } from "../kernel";
import { toggled } from "../state";

interface CheckProps {
  label: string;
  title?: string;
  checked: boolean;
  changes: Record<string, unknown>;
}

function Check({ label, title, checked, changes }: CheckProps) {
  const kernel = useKernel();
  return (
    <label className="wb-check" title={title}>
      <input type="checkbox" checked={checked} onChange={() => kernel.order("options", changes)} />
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
  const checked = useTrait("status")[name];
  return <Check checked={checked} changes={{ [name]: !checked }} {...rest} />;
}

interface PauseProps {
  list: "breakpoints" | "conditions";
  item: string;
  label: string;
}

export function Pause({ list, item, label }: PauseProps) {
  const items = useTrait("status")[list];
  return (
    <Check
      label={label}
      checked={items.includes(item)}
      changes={{ [list]: toggled(items, item) }}
    />
  );
}
