import { type Axes, clamp } from "./geometry";

const ROLES = ["tiles", "rows", "columns"];

interface Props {
  shape: number[];
  axes: Axes;
  index: number[];
  onAxes(axes: Axes): void;
  onIndex(index: number[]): void;
}

/** Each axis runs over the tiles, the rows or the columns, or is held at one index. */
export function AxisPickers({ shape, axes, index, onAxes, onIndex }: Props) {
  function assign(axis: number, role: number) {
    const displaced = axes[role] ?? null;
    const swapped = axes.map((other, i) =>
      i === role ? axis : other === axis ? displaced : other,
    );
    onAxes(swapped as Axes);
  }
  return (
    <div className="wb-axes">
      {shape.map(
        (size, axis) =>
          size > 1 && (
            <span key={axis} title={`Axis ${axis} has size ${size}`}>
              {axis}:
              <select
                aria-label={`Axis ${axis}`}
                value={axes.indexOf(axis)}
                onChange={({ target }) => assign(axis, Number(target.value))}
              >
                {ROLES.map((role, i) => (
                  <option key={role} value={i}>
                    {role}
                  </option>
                ))}
                <option value={-1}>at</option>
              </select>
              {!axes.includes(axis) && (
                <input
                  type="number"
                  aria-label={`Index on axis ${axis}`}
                  value={index[axis]}
                  onChange={({ target }) =>
                    onIndex(index.with(axis, clamp(Math.round(Number(target.value)), 0, size - 1)))
                  }
                />
              )}
            </span>
          ),
      )}
    </div>
  );
}
