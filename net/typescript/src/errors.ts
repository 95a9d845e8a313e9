// What can go wrong, and for a publish, whether the event may have been stored all the same.

/** A failure. `code` is stable: the server's error code, or one of the SDK's own, such as `unreachable`. */
export class WeirlineError extends Error {
  constructor(
    message: string,
    readonly code: string,
  ) {
    super(message);
    this.name = new.target.name;
  }
}

/** An event has no position. */
export class PublishError extends WeirlineError {}

/** The event is not stored and never will be. Sending it again makes no duplicate. */
export class Rejected extends PublishError {}

/** The event may be stored. Sending it again may make a duplicate, unless the topic has a dedup window. */
export class OutcomeUnknown extends PublishError {}

/** The request is stored and may yet be acted on, but its reply will be dropped. */
export class NoReply extends WeirlineError {}

/** Any thrown value, as text. */
export function describe(error: unknown): string {
  try {
    return String(error);
  } catch {
    return "an error that has no text";
  }
}

/** Gives `value` if it is a whole number from `least` to `most`. */
export function within(name: string, value: number, least: number, most = 2 ** 31 - 1): number {
  if (Number.isInteger(value) && value >= least && value <= most) return value;
  throw new WeirlineError(`${name} must be a whole number from ${least} to ${most}, not ${value}`, "invalid_option");
}

/** Refuses an option that would be ignored, such as a misspelt one. */
export function checkOptions(owner: string, options: object, known: readonly string[]): void {
  const unknown = Object.keys(options).find((name) => !known.includes(name));
  if (unknown === undefined) return;
  throw new WeirlineError(`${owner} has no option "${unknown}"; it has ${known.join(", ")}`, "invalid_option");
}
