import type { ButtonHTMLAttributes } from "react";
import { focusBench } from "../keyboard";
import { Icon, type IconName } from "./Icon";

interface Props extends ButtonHTMLAttributes<HTMLButtonElement> {
  icon?: IconName;
}

export function Button({ icon, children, className = "", onClick, ...rest }: Props) {
  return (
    <button
      type="button"
      className={`wb-button ${className}`}
      aria-label={children ? undefined : rest.title}
      onClick={(event) => {
        // Many disable themselves, and the next key would then go to the notebook.
        if (event.detail && !rest.popoverTarget) focusBench(event.currentTarget);
        onClick?.(event);
      }}
      {...rest}
    >
      {icon && <Icon name={icon} />}
      {children}
    </button>
  );
}

interface SwitchProps {
  label: string;
  options: Record<string, string>;
  value: string;
  onChange(value: string): void;
}

export function Switch({ label, options, value, onChange }: SwitchProps) {
  return (
    <span className="wb-switch" role="group" aria-label={label}>
      {Object.entries(options).map(([option, text]) => (
        <Button key={option} aria-pressed={option === value} onClick={() => onChange(option)}>
          {text}
        </Button>
      ))}
    </span>
  );
}
