// The socket to the server, kept open: it waits for the model to load, and comes back after a loss.

import { request, socketProtocols } from "./key.js";

const LONGEST_WAIT_MS = 5000;
const CLOSED_AS_IDLE = 1000;
const LOST = "The connection to the server was lost. Trying again; the conversation will carry on.";
const REFUSED =
  "The server answers, but will not open a live connection. A proxy in between must pass WebSockets on, " +
  `and the server may need --allowed-origins ${location.origin}. Trying again.`;

/** Besides the server's events, it emits "model" before each socket opens, "state", and "closed". */
export class Connection {
  state = "connecting"; // Or "loading", "open", "lost", "resting" or "unsuited"
  #handlers = new Map();
  #socket = null;
  #failures = 0;

  on(type, handler) {
    this.#handlers.set(type, [...(this.#handlers.get(type) ?? []), handler]);
  }

  /** With no connection, the event is dropped: it was meant for a session that has gone. */
  send(type, fields = {}) {
    if (this.state === "open") this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  async open() {
    let reply, body;
    try {
      reply = await request("page/model");
      body = await reply.json();
    } catch {
      return this.#retry("lost", LOST);
    }
    if (!reply.ok) {
      const reason = body.error?.message ?? `The server answered ${reply.status}.`;
      return this.#retry("loading", `${reason} This page will carry on when the server is ready.`);
    }
    this.#emit("model", body);
    if (body.max_model_len || body.hears) this.#connect();
    else this.#enter("unsuited", "This model only reads text aloud, at /v1/audio/speech. It holds no conversation.");
  }

  /** Connects again if the server closed an idle socket. */
  wake() {
    if (this.state === "resting") this.restart();
  }

  /** Leaves the session for a new one. */
  restart() {
    if (!["open", "resting"].includes(this.state)) return;
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
    this.#enter("connecting");
    this.#emit("closed");
    this.open();
  }

  async #connect() {
    let protocols;
    try {
      protocols = await socketProtocols();
    } catch (error) {
      return this.#retry("lost", error instanceof TypeError ? LOST : `${error.message} Trying again.`);
    }
    const url = new URL("v1/realtime", document.baseURI);
    url.protocol = url.protocol.replace("http", "ws");
    let refusal = REFUSED;
    this.#socket = new WebSocket(url, protocols);
    this.#socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      if (event.type === "session.created") {
        this.#failures = 0;
        this.#enter("open");
      }
      if (this.state === "open") this.#emit(event.type, event);
      else if (event.error) refusal = `${event.error.message} Trying again.`;
    };
    this.#socket.onclose = ({ code, reason }) => {
      if (this.state !== "open") this.#retry("lost", refusal);
      else if (code === CLOSED_AS_IDLE) this.#enter("resting");
      else this.#retry("lost", `${reason} ${LOST}`.trim());
      this.#emit("closed");
    };
  }

  #retry(state, explanation) {
    this.#enter(state, explanation);
    const wait = state === "loading" ? 1000 : Math.min(LONGEST_WAIT_MS, 500 * 2 ** this.#failures++);
    setTimeout(() => this.open(), wait);
  }

  #enter(state, explanation) {
    this.state = state;
    this.#emit("state", explanation);
  }

  #emit(type, event) {
    for (const handler of this.#handlers.get(type) ?? []) handler(event);
  }
}
