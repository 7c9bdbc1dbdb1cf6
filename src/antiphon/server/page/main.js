// Joins the parts of the page.

import { Answers } from "./answers.js";
import { Camera } from "./camera.js";
import { Composer } from "./composer.js";
import { Connection } from "./connection.js";
import { byId, releaseFocus } from "./dom.js";
import { Drawings } from "./drawings.js";
import { History } from "./history.js";
import { Microphone } from "./microphone.js";
import { dismiss, notify } from "./notices.js";
import { encode } from "./pcm.js";
import { Player } from "./player.js";
import { Questions } from "./questions.js";
import { Settings } from "./settings.js";
import { runStaff } from "./staff.js";
import { clearTranscript } from "./transcript.js";

const STATES = { connecting: "Connecting", loading: "Loading", lost: "Offline", resting: "Resting", unsuited: "" };
// An answer ended just as it was stopped, or an old frame was forgotten just as it was deleted.
const HARMLESS_ERRORS = ["response_cancel_not_active", "item_not_found"];

const connection = new Connection();
const history = new History(connection);
const player = new Player();
const answers = new Answers(connection, history, player);
const questions = new Questions(connection, history);
const microphone = new Microphone(byId("talk"));
const camera = new Camera(byId("look"), byId("preview"));
const composer = new Composer();
const settings = new Settings();
const drawings = new Drawings();
let model = null;
let [isDuplex, frameDue] = [false, 0]; // A duplex model watches the camera, a frame a second.

function showAbilities() {
  const [answers, hears] = [model.max_model_len > 0, model.hears];
  const can = {
    answers,
    hears,
    converses: hears && answers,
    dictation: hears && !answers,
    sees: Boolean(model.sight),
    speaks: model.voices.length > 0,
    reasons: model.reasons,
    draws: model.drawing_side > 0,
  };
  for (const part of document.querySelectorAll("[data-needs]")) {
    part.hidden = !part.dataset.needs.split(" ").some((ability) => can[ability]);
  }
  const name = model.name === "antiphon" ? "" : model.name.replace(/.*\/(?=.)/, "");
  Object.assign(byId("model"), { textContent: name, title: model.name });
  // The server may have come back with another model.
  if (!can.hears) microphone.stop();
  if (!can.sees) camera.stop();
  if (!can.draws) drawings.on = false;
}

function activity() {
  if (connection.state !== "open") return STATES[connection.state];
  if (questions.speaking) return "Hearing you";
  if (player.playing) return "Speaking";
  if (drawings.underWay) return "Drawing";
  if (answers.underWay) return "Answering";
  return microphone.on ? "Listening" : "Ready";
}

function showState() {
  byId("state").textContent = activity();
  const quiet = !answers.underWay && !drawings.underWay && !player.playing;
  if (quiet) releaseFocus(byId("stop"));
  byId("stop").hidden = quiet;
}

function stop() {
  answers.stop();
  drawings.stop();
}

/** Returns whether the request went. */
function draw(text, attachments) {
  const frame = questions.cameraFrame();
  const shown = [...attachments, ...(frame ? [{ parts: [frame], label: "From the camera" }] : [])];
  const pictures = shown.flatMap(({ parts, label }) => parts.map(({ image_url: url }) => ({ url, label })));
  const fault = !text ? "Say what to draw, or what to change." : pictures.some(({ url }) => !url) && "Sound cannot go into a picture.";
  if (fault) {
    notify("unsent", fault);
    return false;
  }
  dismiss("unsent");
  stop();
  drawings.draw(text, pictures, settings.drawing());
  return true;
}

const configure = () => connection.send("session.update", { session: settings.session() });

connection.on("model", (served) => {
  model = served;
  showAbilities();
  composer.suit(model);
  settings.suit(model);
});
connection.on("state", (explanation) => {
  if (explanation) notify("connection", explanation, { calm: true });
  else dismiss("connection");
  if (connection.state === "open") dismiss("unsent");
  if (connection.state === "resting") microphone.stop();
  showState();
});
connection.on("session.created", () => {
  configure();
  history.restore();
});
connection.on("session.updated", ({ session }) => {
  isDuplex = Boolean(session.auto_response);
});
connection.on("error", ({ error }) => {
  if (!HARMLESS_ERRORS.includes(error.code)) notify("server", error.message);
  // The response that followed a refused message would answer an older one.
  if (error.code === "context_length_exceeded" && error.param === "item") answers.stop();
});

settings.onchange = configure;
drawings.onedit = (url, name) => {
  drawings.on = true;
  composer.attachPicture(url, name);
};
player.onchange = answers.onchange = drawings.onchange = questions.onchange = microphone.onchange = showState;
microphone.onsound = (samples) => {
  const frame = isDuplex && performance.now() >= frameDue && camera.frame(model.sight.video_side);
  if (frame) frameDue = performance.now() + 1000;
  const video_frames = frame ? [frame.image_url.split(",")[1]] : undefined;
  connection.send("input_audio_buffer.append", { audio: encode(samples), video_frames });
};
questions.cameraFrame = () => camera.frame(model.sight?.video_side);
questions.waitingAttachments = () => composer.takeAttachments();
composer.onsend = (text, attachments) => {
  if (drawings.on) return draw(text, attachments);
  if (connection.state !== "open") {
    notify("unsent", "Your message has not been sent, since there is no connection yet.");
    return false;
  }
  dismiss("server");
  answers.stop();
  questions.write(text, attachments);
  if (model.max_model_len) answers.request();
  return true;
};

byId("stop").onclick = stop;
byId("restart").onclick = () => {
  drawings.stop();
  connection.restart();
  history.clear();
  clearTranscript();
};
addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && !byId("settings").matches(":popover-open")) stop();
});
for (const type of ["click", "submit"]) {
  byId("composer").addEventListener(type, () => model.voices.length && player.unlock());
}
for (const type of ["pointerdown", "keydown", "click", "drop"]) addEventListener(type, () => connection.wake());

runStaff(byId("staff"), { "var(--blue)": () => microphone.level, "var(--red)": () => player.level });
showState();
connection.open();
