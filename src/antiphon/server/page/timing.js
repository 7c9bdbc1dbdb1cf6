// The bar under an answer: where the time went, from the end of the question to the first sound.

import { element } from "./dom.js";

const SHORTEST_SCALE_MS = 1500; // Quick turns share one scale, so they can be compared by eye.

const seconds = (ms) => `${(ms / 1000).toFixed(2)} s`;

/** The pause has a lane of its own, since the server works ahead during it. */
function spans({ turn_ended, heard, first_text, first_audio, done }) {
  const steps = [
    ["hearing", heard, "Turning speech into words"],
    ["reading", first_text, "Reading the conversation, up to the first word of the answer"],
    first_audio == null
      ? ["writing", done, "Writing the rest of the answer"]
      : ["voicing", first_audio, "Writing the first clause and making its sound"],
  ];
  const found = [];
  if (turn_ended > 0) found.push({ name: "pause", from: 0, to: turn_ended, title: "Waiting to see if you go on" });
  let from = 0;
  for (const [name, to, title] of steps) {
    if (!(to > from)) continue;
    found.push({ name, from, to, title });
    from = to;
  }
  return found;
}

export function timingBar(timings) {
  const parts = spans(timings);
  const scale = Math.max(SHORTEST_SCALE_MS, ...parts.map(({ to }) => to));
  const bar = element("div", { className: "bar", ariaHidden: "true" });
  const caption = element("figcaption");
  const [what, first] = timings.first_audio == null ? ["word", timings.first_text] : ["sound", timings.first_audio];
  if (first != null) caption.append(element("strong", {}, `First ${what} in ${seconds(first)}`));
  for (const { name, from, to, title } of parts) {
    const span = bar.appendChild(element("span", { className: name, title }));
    Object.assign(span.style, { left: `${(100 * from) / scale}%`, width: `${(100 * (to - from)) / scale}%` });
    caption.append(" ", element("span", { className: `key ${name}`, title }, `${name} ${seconds(to - from)}`));
  }
  if (timings.done != null) caption.append(" ", element("span", {}, `done at ${seconds(timings.done)}`));
  return element("figure", { className: "timing" }, bar, caption);
}
