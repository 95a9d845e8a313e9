// Failures of publishes that neither a receipt nor a flush has given to the caller. They are printed at the exit.

const MOST_FAILURES = 16;
const unseen = new Set<Error>();

function print(): void {
  for (const { message } of unseen) console.error("weirline: a publish failed: %s", message);
}

export function noteUnseen(failure: Error): void {
  if (unseen.size === 0) process.once("exit", print);
  if (unseen.size < MOST_FAILURES) unseen.add(failure);
}

export function seen(failure: Error): Error {
  if (unseen.delete(failure) && unseen.size === 0) process.off("exit", print);
  return failure;
}
