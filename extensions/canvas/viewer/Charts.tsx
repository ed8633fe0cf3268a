import type { Colours } from "../state";
import { spelled } from "./paint";

export interface Histogram {
  shares: number[];
  low: number;
  high: number;
}

interface BarsProps {
  title: string;
  heights: number[]; // from 0 to 1
  ends: [string, string];
  marksFull?: boolean;
}

function Bars({ title, heights, ends, marksFull }: BarsProps) {
  return (
    <figure className="wb-bars">
      <svg
        viewBox={`0 0 ${heights.length} 1`}
        preserveAspectRatio="none"
        role="img"
        aria-label={title}
      >
        {heights.map((height, x) => {
          const tall = height && Math.max(height, 0.04);
          const kind = marksFull && height === 1 ? "wb-full" : undefined;
          return (
            <rect key={x} className={kind} x={x + 0.06} y={1 - tall} width={0.88} height={tall} />
          );
        })}
      </svg>
      <figcaption>
        <span>{ends[0]}</span>
        <span>{title}</span>
        <span>{ends[1]}</span>
      </figcaption>
    </figure>
  );
}

export function ValueBars({ histogram, isLog }: { histogram: Histogram; isLog: boolean }) {
  const { shares, low, high } = histogram;
  const least = Math.min(...shares.filter(Boolean));
  const counts = isLog ? shares.map((share) => Math.log1p(share / least)) : shares;
  const most = Math.max(...counts);
  if (!most) return null;
  const heights = counts.map((count) => count / most);
  return (
    <Bars title="Non-zero values" heights={heights} ends={[spelled(low, 6), spelled(high, 6)]} />
  );
}

export function ZeroBars({ shares, axis, size }: { shares: number[]; axis: number; size: number }) {
  if (!shares.some(Boolean)) return null;
  return (
    <Bars
      title={`Zeros along axis ${axis}`}
      heights={shares}
      ends={["0", `${size - 1}`]}
      marksFull
    />
  );
}

export function Legend({ colours, peak }: { colours: Colours; peak: number }) {
  const { ramp, zero, nan, inf } = colours;
  return (
    <span className="wb-legend">
      <i style={{ background: `linear-gradient(to right, ${ramp.join()})`, width: 24 }} />±
      {spelled(peak, 4)}
      <i style={{ background: zero }} />0
      <i style={{ background: nan }} />
      NaN
      <i style={{ background: inf }} />
      Inf
    </span>
  );
}
