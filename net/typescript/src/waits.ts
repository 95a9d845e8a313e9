// Small tools for waiting.

/** Wakes everyone who waits for something to change. */
export class Change {
  #next: Promise<void> | undefined;
  #wake: (() => void) | undefined;

  wait(): Promise<void> {
    return (this.#next ??= new Promise((resolve) => (this.#wake = resolve)));
  }

  announce(): void {
    this.#wake?.();
    this.#next = this.#wake = undefined;
  }
}

/** Ends after `ms`, or sooner when `signal` aborts. */
export function pause(ms: number, signal?: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", end);
      resolve();
    };
    const timer = setTimeout(end, signal?.aborted ? 0 : ms);
    signal?.addEventListener("abort", end);
  });
}

/** Waits for all, and then throws the first failure. */
export async function allOf(work: Promise<unknown>[]): Promise<void> {
  for (const ended of await Promise.allSettled(work)) {
    if (ended.status === "rejected") throw ended.reason;
  }
}
