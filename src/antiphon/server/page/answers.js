// The model's turns: shown, played, and cut to what was heard when they are interrupted.

import { announce } from "./notices.js";
import { RATE } from "./pcm.js";
import { Turn } from "./transcript.js";

export class Answers {
  onchange = () => {};
  #connection;
  #history;
  #player;
  #latest = null; // Only the latest answer can be under way or playing.
  #yields = true; // To the person's voice
  #requested = false; // And not yet begun
  #truncated = new Map(); // Turns by item id, until the server says which words were heard

  constructor(connection, history, player) {
    [this.#connection, this.#history, this.#player] = [connection, history, player];
    const onAnswer = (type, handler) =>
      connection.on(type, (event) => {
        const id = event.response_id ?? event.response.id;
        if (id === this.#latest?.id) handler(this.#latest, event);
      });
    const write = (answer, { item_id, delta, reasoning }) => {
      answer.itemId = item_id;
      if (reasoning) answer.turn.think(reasoning);
      answer.turn.write(delta);
    };

    connection.on("response.created", ({ response: { id } }) => {
      this.silence();
      this.#requested = false;
      this.#latest = { id, turn: new Turn("assistant"), samples: 0, done: false, silenced: false };
      this.onchange();
    });
    onAnswer("response.output_text.delta", write);
    onAnswer("response.output_audio_transcript.delta", (answer, event) => {
      answer.spoken = true;
      write(answer, event);
    });
    onAnswer("response.output_audio.delta", (answer, { item_id, delta }) => {
      Object.assign(answer, { itemId: item_id, spoken: true });
      if (!answer.silenced) answer.samples += player.play(delta, answer);
    });
    onAnswer("response.done", (answer, { response }) => this.#finish(answer, response));
    // The server cancels, unless the model listens while it speaks and decides for itself.
    connection.on("input_audio_buffer.speech_started", () => this.#yields && this.silence());
    connection.on("session.updated", ({ session }) => {
      this.#yields = session.audio?.input?.turn_detection?.interrupt_response !== false;
    });
    connection.on("conversation.item.truncated", ({ item_id }) => {
      connection.send("conversation.item.retrieve", { item_id });
    });
    connection.on("conversation.item.retrieved", ({ item }) => {
      const heard = item.content.map((part) => part.transcript ?? part.text ?? "").join("");
      history.setWords(item.id, heard);
      this.#truncated.get(item.id)?.cut(heard);
      this.#truncated.delete(item.id);
    });
    connection.on("closed", () => {
      this.#requested = false;
      this.silence();
      if (this.underWay) this.#finish(this.#latest, { status: "failed" });
    });
  }

  get underWay() {
    return this.#latest?.done === false;
  }

  request() {
    this.#requested = true;
    this.#connection.send("response.create");
  }

  stop() {
    if (this.underWay || this.#requested) this.#connection.send("response.cancel");
    this.silence();
  }

  silence() {
    const answer = this.#latest;
    if (!answer || answer.silenced) return;
    const unplayed = this.#player.stop(answer);
    Object.assign(answer, { silenced: true, played: answer.samples - unplayed });
    if (answer.spoken && (unplayed || !answer.done)) this.#truncate(answer);
  }

  #truncate({ itemId, played, turn }) {
    this.#truncated.set(itemId, turn);
    const audio_end_ms = Math.floor((played / RATE) * 1000);
    this.#connection.send("conversation.item.truncate", { item_id: itemId, content_index: 0, audio_end_ms });
  }

  #finish(answer, { status, status_details, timings }) {
    const { turn, itemId, spoken } = answer;
    if (status === "cancelled") this.silence();
    // Words that were on their way when it was silenced were not heard either.
    if (spoken && answer.silenced && !this.#truncated.has(itemId)) this.#truncate(answer);
    answer.done = true;
    this.#history.setWords(itemId, turn.text);
    if (status === "failed") turn.note(status_details?.error?.message ?? "The answer broke off.", { failure: true });
    if (status === "incomplete") turn.note("The answer reached its length limit.");
    if (status === "cancelled" && turn.text && !spoken) turn.note("Stopped.");
    if (status === "completed" && !turn.text) turn.note("The model gave no answer.");
    if (timings && turn.text) turn.time(timings);
    turn.finish();
    if (!spoken) announce(turn.text);
    this.onchange();
  }
}
