import { useState } from "react";
import { useKernel, useTrait } from "../kernel";
import { focusBench } from "../keyboard";

const MOST_SHOWN = 8;

export function Finder() {
  const kernel = useKernel();
  const { boxes } = useTrait("graph");
  const [query, setQuery] = useState("");
  const words = query.trim().toLowerCase();
  const found = (words ? boxes : [])
    .filter(({ name, label }) => `${name} ${label}`.toLowerCase().includes(words))
    .toSorted(
      (a, b) => Number(b.name.toLowerCase() === words) - Number(a.name.toLowerCase() === words),
    );

  function go(box: string, from: Element) {
    focusBench(from);
    setQuery("");
    void kernel.order("select", { box });
  }

  return (
    <div className="wb-finder">
      <input
        type="search"
        placeholder="Find"
        aria-label="Find by name"
        value={query}
        onChange={({ target }) => setQuery(target.value)}
        onKeyDown={({ key, currentTarget }) =>
          key === "Enter" && found[0] && go(found[0].id, currentTarget)
        }
      />
      {words && (
        <div className="wb-found">
          {found.slice(0, MOST_SHOWN).map(({ id, name }) => (
            <button
              key={id}
              className="wb-button wb-item"
              onClick={({ currentTarget }) => go(id, currentTarget)}
            >
              {name}
            </button>
          ))}
          <p className="wb-hint">{found.length.toLocaleString("en")} found</p>
        </div>
      )}
    </div>
  );
}
