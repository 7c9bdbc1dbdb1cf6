// The conversation as it is shown.

import { byId, element } from "./dom.js";
import { timingBar } from "./timing.js";

const [scroller, transcript] = [byId("scroller"), byId("transcript")];

// It follows the newest words, unless the reader has scrolled back.
let following = true;
let lastTop = 0;
scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  following = scrollHeight - scrollTop - clientHeight < 40 || (following && scrollTop >= lastTop);
  lastTop = scrollTop;
};
const follower = new ResizeObserver(() => {
  if (following && transcript.hasChildNodes()) scroller.scrollTop = scroller.scrollHeight;
});
follower.observe(transcript);
follower.observe(scroller);

export function clearTranscript() {
  transcript.replaceChildren();
}

export class Turn {
  #words = element("p", { className: "words", dir: "auto" });
  #pictures = element("div", { className: "pictures" });
  #body = element("div", {}, this.#words, this.#pictures);
  #reasoning = null;
  #article;

  constructor(role) {
    const speaker = element("h2", {}, role === "user" ? "You" : "Antiphon");
    this.#article = element("article", { className: `turn ${role}`, ariaBusy: "true" }, speaker, this.#body);
    transcript.append(this.#article);
    following ||= role === "user";
  }

  get text() {
    return this.#words.textContent;
  }

  set text(text) {
    this.#words.textContent = text;
  }

  write(text) {
    const visible = this.#words.hasChildNodes() ? text : text.trimStart();
    if (visible) this.#words.append(visible);
  }

  think(text, title = "Reasoning") {
    if (!this.#reasoning) {
      this.#reasoning = element("p", { dir: "auto" });
      const summary = element("summary", {}, title);
      this.#words.before(element("details", { className: "reasoning" }, summary, this.#reasoning));
      text = text.trimStart();
    }
    this.#reasoning.append(text);
  }

  show(url, description) {
    this.#pictures.append(element("img", { src: url, alt: description, title: description }));
  }

  append(part) {
    this.#body.append(part);
  }

  note(text, { failure = false } = {}) {
    const note = element("p", { className: failure ? "note failure" : "note", dir: "auto" }, text);
    this.#body.insertBefore(note, this.#body.querySelector(".timing"));
  }

  /** Strikes out what follows `heard`. */
  cut(heard) {
    const [text, kept] = [this.text, heard.trim().length];
    const unheard = element("s", { className: "unheard", title: "Never played" }, text.slice(kept));
    this.#words.replaceChildren(text.slice(0, kept), unheard);
  }

  time(timings) {
    this.#body.append(timingBar(timings));
  }

  /** A turn that ends with nothing in it leaves no trace. */
  finish() {
    this.#article.ariaBusy = "false";
    if (!this.text && !this.#body.querySelector("img, details, .note")) this.#article.remove();
  }
}
