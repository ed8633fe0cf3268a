import { spelled } from "./paint";

export interface Chart {
  title: string;
  is_log: boolean;
  lines: { name: string; colour: string; steps: number[]; values: number[] }[];
}

export function Curves({ chart: { title, is_log, lines } }: { chart: Chart }) {
  const values = lines.flatMap((line) => line.values).filter((value) => !is_log || value > 0);
  const [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 0];
  const last = Math.max(...lines.flatMap((line) => line.steps), 1);
  const stretch = is_log ? (value: number) => Math.log(Math.max(value, low)) : Number;
  const height = (value: number) =>
    (stretch(value) - stretch(low)) / (stretch(high) - stretch(low)) || 0;
  return (
    <figure className="wb-curves">
      <figcaption>{title}</figcaption>
      <div>
        <svg viewBox="0 -0.03 1 1.06" preserveAspectRatio="none" role="img" aria-label={title}>
          {lines.map(({ name, colour, steps, values: ys }) => (
            <polyline
              key={name}
              stroke={colour}
              points={ys.map((y, i) => `${steps[i]! / last},${1 - height(y)}`).join(" ")}
            />
          ))}
        </svg>
        <small>{spelled(high, 5)}</small>
        <small>{spelled(low, 5)}</small>
      </div>
      {lines.map(({ name, colour }) => (
        <small key={name} style={{ color: colour }}>
          {name}{" "}
        </small>
      ))}
    </figure>
  );
}
