// Figures as text.

export const percent = (share) => `${Math.round(100 * share)}%`;
export const times = (ratio) => `${ratio.toFixed(2)}×`;
export const seconds = (milliseconds) => `${(milliseconds / 1000).toFixed(2)} s`;
export const speed = (rate) => `${rate.toFixed(rate < 100 ? 1 : 0)} tok/s`;
export const megabytes = (bytes) => `${Math.round(bytes / 1e6).toLocaleString("en")} MB`;

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

/** What the `timings` of one reply say about it. */
export function replyFigures(timings) {
  const { predicted_per_second: rate, draft_n: drafted, draft_n_accepted: accepted } = timings;
  const figures = rate ? [speed(rate)] : [];
  figures.push(count(timings.predicted_n, "token"));
  figures.push(
    drafted
      ? `${accepted} of ${count(drafted, "draft token")} accepted (${percent(accepted / drafted)})`
      : "no draft tokens",
  );
  return figures;
}
