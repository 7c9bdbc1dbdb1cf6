// Pictures that the model draws or edits, shown as they take shape.

import { byId, element } from "./dom.js";
import { refusal, request } from "./key.js";
import { announce } from "./notices.js";
import { Turn } from "./transcript.js";

const PREVIEWS = 5;

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = read.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: ")).map((line) => JSON.parse(line.slice(6)));
  }
}

/** The place of one picture in a turn. */
class Easel {
  #image = element("img", { hidden: true });
  #bar = element("progress", { ariaLabel: "Drawing" });
  #status = element("span", {}, "Getting ready");
  #caption = element("figcaption", {}, this.#bar, this.#status);
  #began = performance.now();
  figure = element("figure", { className: "drawing" }, this.#image, this.#caption);

  constructor(prompt) {
    this.prompt = prompt;
  }

  plan() {
    this.#status.textContent = "Planning";
  }

  advance({ step, steps }) {
    Object.assign(this.#bar, { max: steps, value: step });
    this.#status.textContent = `Step ${step} of ${steps}`;
  }

  show({ b64_json }, alt = `A preview of: ${this.prompt}`) {
    Object.assign(this.#image, { src: `data:image/png;base64,${b64_json}`, alt, hidden: false });
  }

  finish(event, onedit) {
    this.show(event, this.prompt);
    const [url, seconds] = [this.#image.src, (performance.now() - this.#began) / 1000];
    const name = this.prompt.match(/[\p{L}\p{N}]+/gu)?.slice(0, 6).join("-").slice(0, 60) ?? "picture";
    this.#caption.replaceChildren(
      element("button", { onclick: () => onedit(url, `${name}.png`) }, "Edit"),
      element("a", { href: url, download: `${name}.png` }, "Save"),
      element("span", {}, `${event.size.replace("x", " × ")} in ${seconds.toFixed(1)} s`),
    );
  }

  /** The last preview stays, if there was one. */
  abandon() {
    (this.#image.hidden ? this.figure : this.#caption).remove();
  }
}

export class Drawings {
  onchange = () => {};
  onedit = () => {}; // Gets a picture's URL and a name for it
  #stopper = null;

  constructor() {
    byId("draw").onclick = () => (this.on = !this.on);
  }

  /** Whether a message asks for a picture. */
  get on() {
    return byId("draw").ariaPressed === "true";
  }

  set on(on) {
    byId("draw").ariaPressed = String(on);
    byId("message").placeholder = on ? "Describe a picture, or a change" : "Write a message";
  }

  get underWay() {
    return this.#stopper !== null;
  }

  stop() {
    this.#stopper?.abort();
  }

  /** `pictures`, each `{url, label}`, make it an edit. */
  async draw(prompt, pictures, settings) {
    const question = Object.assign(new Turn("user"), { text: prompt });
    for (const { url, label } of pictures) question.show(url, label);
    question.finish();
    const [turn, easel, stopper] = [new Turn("assistant"), new Easel(prompt), new AbortController()];
    turn.append(easel.figure);
    this.#stopper = stopper;
    this.onchange();
    const images = pictures.map(({ url }) => ({ image_url: url }));
    const body = { prompt, images, ...settings, stream: true, stream_progress: true, partial_images: PREVIEWS };
    try {
      const reply = await request(`v1/images/${images.length ? "edits" : "generations"}`, body, stopper.signal);
      if (!reply.ok) throw new Error(await refusal(reply));
      easel.finish(await this.#follow(reply, turn, easel), this.onedit);
      announce("The picture is ready.");
    } catch (error) {
      easel.abandon();
      if (stopper.signal.aborted) turn.note("Stopped.");
      else turn.note(error instanceof TypeError ? "The connection was lost." : error.message, { failure: true });
    }
    turn.finish();
    if (this.#stopper === stopper) this.#stopper = null;
    this.onchange();
  }

  /** Resolves to the event with the finished picture. */
  async #follow(reply, turn, easel) {
    for await (const event of events(reply)) {
      if (event.error) throw new Error(event.error.message);
      const kind = event.type.split(".")[1];
      if (kind === "completed") return event;
      if (kind === "partial_image") easel.show(event);
      if (kind === "progress") easel.advance(event);
      if (kind === "plan") {
        easel.plan();
        turn.think(event.delta, "Plan");
      }
    }
    throw new Error("The picture broke off.");
  }
}
