// A copy of the conversation that the server holds, with which a new session can carry on.

const MOST_RESTORED = 100;

export class History {
  #connection;
  #items = new Map(); // By id, in the server's order
  #offered = new Map(); // Sent, but not yet accepted. What the server refuses is never sent again.
  #count = 0;

  constructor(connection) {
    this.#connection = connection;
    connection.on("conversation.item.added", ({ item: { id, role } }) => {
      if (!this.#items.has(id)) this.#items.set(id, { role, content: this.#offered.get(id) ?? [] });
      this.#offered.delete(id);
    });
    connection.on("conversation.item.deleted", ({ item_id }) => this.#items.delete(item_id));
  }

  /** Sends a message from the person, and returns its id. */
  add(content) {
    const id = `page_${++this.#count}`;
    // A recording comes back as its transcript, in `setWords`.
    this.#offered.set(id, content.filter(({ type }) => type !== "input_audio"));
    this.#create(id, "user", content);
    return id;
  }

  remove(id) {
    const isThere = this.#items.delete(id) || this.#offered.has(id);
    if (isThere) this.#connection.send("conversation.item.delete", { item_id: id });
  }

  /** Adds what was heard to a message from the person, or replaces the words of an answer. */
  setWords(id, text) {
    const item = this.#items.get(id);
    if (item?.role === "assistant") item.content = text ? [{ type: "output_text", text }] : [];
    else if (item && text) item.content.push({ type: "input_text", text });
  }

  restore() {
    const kept = [...this.#items].filter(([, { content }]) => content.length).slice(-MOST_RESTORED);
    this.#items = new Map(kept);
    this.#offered.clear();
    for (const [id, { role, content }] of kept) this.#create(id, role, content);
  }

  clear() {
    this.#items.clear();
  }

  #create(id, role, content) {
    this.#connection.send("conversation.item.create", { item: { id, type: "message", role, content } });
  }
}
