/** The line to the kernel: its state comes in as traits, and commands go out as messages. */

import type { AnyModel } from "@anywidget/types";
import { createContext, use, useCallback, useEffect, useRef, useState } from "react";
import { useSyncExternalStore } from "react";
import type { Traits } from "./state";

type Arguments = Record<string, unknown>;

interface Reply {
  id: string;
  result?: unknown;
  error?: string;
}

const PATIENCE_MS = 2000;

export class Kernel extends EventTarget {
  /** Why the last command was refused, or that the kernel is not answering. */
  notice = "";
  #waiting = new Map<string, (reply: Reply, buffer?: DataView) => void>();
  #prefix = Math.random().toString(36); // all views of one widget hear all replies
  #sent = 0;

  constructor(readonly model: AnyModel) {
    super();
    model.on("msg:custom", this.#receive);
  }

  dispose() {
    this.model.off("msg:custom", this.#receive);
  }

  #receive = (reply: Reply, buffers?: DataView[]) => {
    this.#waiting.get(reply.id)?.(reply, buffers?.[0]);
    this.#waiting.delete(reply.id);
  };

  ask<T>(command: string, args: Arguments = {}, buffer?: ArrayBuffer): Promise<T> {
    const id = `${this.#prefix}-${this.#sent++}`;
    return new Promise((resolve, reject) => {
      this.#waiting.set(id, ({ result, error }, binary) =>
        error === undefined ? resolve((binary ?? result) as T) : reject(new Error(error)),
      );
      this.model.send({ id, command, arguments: args }, undefined, buffer && [buffer]);
    });
  }

  /** For what the user asked for. A refusal is shown to them, and gives undefined. */
  async order<T>(command: string, args?: Arguments, buffer?: ArrayBuffer): Promise<T | undefined> {
    const slow = setTimeout(() => this.tell("Waiting for the kernel…"), PATIENCE_MS);
    try {
      const result = await this.ask<T>(command, args, buffer);
      this.tell("");
      return result;
    } catch (error) {
      this.tell((error as Error).message);
      return undefined;
    } finally {
      clearTimeout(slow);
    }
  }

  edit(edit: string, args: Arguments) {
    return this.order("edit", { edit, ...args });
  }

  tell(notice: string) {
    this.notice = notice;
    this.dispatchEvent(new Event("notice"));
  }
}

export const KernelContext = createContext<Kernel | null>(null);
export const useKernel = () => use(KernelContext)!;

export function useTrait<Name extends keyof Traits>(name: Name): Traits[Name] {
  const { model } = useKernel();
  const subscribe = useCallback(
    (notify: () => void) => {
      model.on(`change:_${name}`, notify);
      return () => model.off(`change:_${name}`, notify);
    },
    [model, name],
  );
  return useSyncExternalStore(subscribe, () => model.get(`_${name}`));
}

export function useNotice(): string {
  const kernel = useKernel();
  const subscribe = useCallback(
    (notify: () => void) => {
      kernel.addEventListener("notice", notify);
      return () => kernel.removeEventListener("notice", notify);
    },
    [kernel],
  );
  return useSyncExternalStore(subscribe, () => kernel.notice);
}

export interface Answer<Question, T> {
  question: Question;
  value?: T;
  error?: string;
}

/**
 * The latest answer to a question that keeps changing, with the question that it answers.
 * Only one is on its way at a time, so that dragging never builds up a queue in the kernel.
 */
export function useAnswer<T, Question extends Arguments = Arguments>(
  command: string,
  question: Question | null,
  revision: unknown = 0,
): Answer<Question, T> | undefined {
  const kernel = useKernel();
  const key = JSON.stringify([question, revision]);
  const [answer, setAnswer] = useState<Answer<Question, T> & { key: string }>();
  const isBusy = useRef(false);
  useEffect(() => {
    const [asked] = JSON.parse(key) as [Question | null];
    if (isBusy.current || !asked || answer?.key === key) return;
    isBusy.current = true;
    void kernel
      .ask<T>(command, asked)
      .then((value) => ({ value }))
      .catch((error: Error) => ({ error: error.message }))
      .then((outcome) => {
        isBusy.current = false;
        setAnswer({ key, question: asked, ...outcome });
      });
  }, [kernel, command, key, answer]);
  return question ? answer : undefined;
}

/** Counts up at this interval. The page polls, since Jupyter drops messages that come too fast. */
export function useTicks(milliseconds: number | undefined) {
  const [ticks, setTicks] = useState(0);
  useEffect(() => {
    const timer = milliseconds && setInterval(() => setTicks((count) => count + 1), milliseconds);
    return () => clearInterval(timer);
  }, [milliseconds]);
  return ticks;
}
