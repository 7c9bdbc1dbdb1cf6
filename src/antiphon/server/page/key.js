// The key of a server that wants one. It is kept only as long as the tab.

import { byId, ifAllowed } from "./dom.js";

const STORED = "antiphon.key";
let key = ifAllowed(() => sessionStorage.getItem(STORED));
let asking = null;

function ask() {
  const [dialog, field] = [byId("unlock"), byId("key")];
  byId("key-refused").hidden = !key;
  field.value = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      if (!field.value.trim() || !field.validity.valid) return dialog.showModal(); // Nothing works without it.
      [key, field.value, asking] = [field.value.trim(), "", null];
      ifAllowed(() => sessionStorage.setItem(STORED, key));
      resolve();
    };
  });
}

/** Gets `path`, or posts `body` to it as JSON. If the key is missing or refused, it asks for one and goes on. */
export async function request(path, body, signal) {
  const headers = { ...(key && { Authorization: `Bearer ${key}` }), ...(body && { "Content-Type": "application/json" }) };
  const reply = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (reply.status !== 401) return reply;
  await (asking ??= ask());
  return request(path, body, signal);
}

export async function refusal(reply) {
  const body = await reply.json().catch(() => ({}));
  return body.error?.message ?? `The server answered ${reply.status}.`;
}

/** A socket takes no header, and few characters in a subprotocol, so the key is traded for a brief one. */
export async function socketProtocols() {
  if (!key) return ["realtime"];
  const reply = await request("v1/realtime/client_secrets", { expires_after: { seconds: 60 } });
  if (!reply.ok) throw new Error(await refusal(reply));
  return ["realtime", `openai-insecure-api-key.${(await reply.json()).value}`];
}
