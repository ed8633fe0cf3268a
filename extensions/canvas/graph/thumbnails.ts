import { useEffect, useState } from "react";
import { type Kernel, useKernel } from "../kernel";

type Pictures = Record<string, string | null>;

/** One run's thumbnails. Those that come on screen together are asked for together. */
class Album {
  #asked = new Map<string, Promise<Pictures>>();
  #batch?: { boxes: string[]; pictures: Promise<Pictures> };

  constructor(
    readonly kernel: Kernel,
    readonly revision: number,
  ) {}

  async get(box: string) {
    if (!this.#asked.has(box)) {
      this.#batch ??= { boxes: [], pictures: this.#fetchSoon() };
      this.#batch.boxes.push(box);
      this.#asked.set(box, this.#batch.pictures);
    }
    return (await this.#asked.get(box)!)[box];
  }

  async #fetchSoon() {
    await new Promise((resolve) => setTimeout(resolve, 40));
    const { boxes } = this.#batch!;
    this.#batch = undefined;
    return this.kernel.ask<Pictures>("thumbnails", { boxes }).catch((): Pictures => ({}));
  }
}

const albums = new WeakMap<Kernel, Album>();

export function useThumbnail(box: string, revision: number) {
  const kernel = useKernel();
  const [url, setUrl] = useState<string | null>();
  useEffect(() => {
    let isWanted = true;
    if (albums.get(kernel)?.revision !== revision) albums.set(kernel, new Album(kernel, revision));
    void albums
      .get(kernel)!
      .get(box)
      .then((found) => isWanted && setUrl(found));
    return () => void (isWanted = false);
  }, [kernel, box, revision]);
  return url;
}
