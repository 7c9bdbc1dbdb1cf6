// What went wrong, in words. A topic shows one notice at a time.

import { byId, closeButton, element, releaseFocus } from "./dom.js";

const shown = new Map();

/** A calm notice tells of a state, so it stays until that has passed. */
export function notify(topic, text, { calm = false } = {}) {
  if (shown.get(topic)?.textContent === text) return;
  dismiss(topic);
  const notice = element("div", { className: calm ? "notice calm" : "notice" }, element("p", {}, text));
  if (!calm) notice.append(closeButton("Dismiss", () => dismiss(topic)));
  shown.set(topic, byId("notices").appendChild(notice));
}

export function dismiss(topic) {
  if (!shown.has(topic)) return;
  releaseFocus(shown.get(topic));
  shown.get(topic).remove();
  shown.delete(topic);
}

/** For screen readers alone. */
export function announce(text) {
  byId("announcer").replaceChildren(element("span", {}, text));
}
