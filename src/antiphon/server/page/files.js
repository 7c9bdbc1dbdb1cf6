// Turns a file into parts of a message. Its bytes say what it is, not its name.

import { RATE, encode } from "./pcm.js";
import { picturePart } from "./pictures.js";

const MOST_SECONDS = 120;
const MOST_SOUND_BYTES = 200 * 2 ** 20; // A file with sound is read whole.
const MOST_FRAMES = 8;

/** Resolves to whether `media` reached `event`, rather than failing. */
function reaches(media, event) {
  return new Promise((resolve) => {
    media.addEventListener(event, () => resolve(true), { once: true });
    media.addEventListener("error", () => resolve(false), { once: true });
  });
}

async function seek(video, seconds) {
  video.currentTime = seconds;
  if (!(await reaches(video, "seeked"))) throw new Error("it is damaged.");
}

async function frames(video, sight) {
  const wanted = Math.round(video.duration * sight.video_fps);
  const count = Math.max(1, Math.min(wanted, sight.video_frames, MOST_FRAMES));
  const parts = [];
  for (let index = 0; index < count; index++) {
    await seek(video, ((index + 0.5) / count) * video.duration);
    parts.push(picturePart(video, sight.video_side));
  }
  return parts;
}

async function sound(file, seconds) {
  if (seconds > MOST_SECONDS) throw new Error(`it is over the limit of ${MOST_SECONDS / 60} minutes.`);
  if (file.size > MOST_SOUND_BYTES) throw new Error(`it is over the limit of ${MOST_SOUND_BYTES / 2 ** 20} MB.`);
  const decoding = new OfflineAudioContext(1, 1, RATE).decodeAudioData(await file.arrayBuffer());
  const buffer = await decoding.catch(() => Promise.reject(new Error("this browser finds no sound in it.")));
  const mono = new Float32Array(buffer.length);
  for (let channel = 0; channel < buffer.numberOfChannels; channel++) {
    buffer.getChannelData(channel).forEach((sample, at) => (mono[at] += sample / buffer.numberOfChannels));
  }
  return { type: "input_audio", audio: encode(mono) };
}

async function partsAt(url, file, model) {
  const image = Object.assign(new Image(), { src: url });
  if (await reaches(image, "load")) {
    if (!model.sight) throw new Error("this model cannot see.");
    return { parts: [picturePart(image, model.sight.image_side)], label: file.name };
  }
  const media = Object.assign(document.createElement("video"), { src: url, muted: true, preload: "auto" });
  if (!(await reaches(media, "loadedmetadata"))) {
    throw new Error("it is not a picture, a recording or a video that this browser can read.");
  }
  // What a browser recorded states no length, until its end has been found.
  if (media.duration === Infinity) await seek(media, Number.MAX_SAFE_INTEGER);
  if (media.videoWidth && model.sight) {
    const parts = await frames(media, model.sight);
    const track = model.hears && (await sound(file, media.duration).catch(() => null));
    const label = `${file.name} (${parts.length} frame${parts.length > 1 ? "s" : ""}, ${track ? "with" : "no"} sound)`;
    return { parts: track ? [...parts, track] : parts, label };
  }
  if (!model.hears) throw new Error(`this model cannot ${media.videoWidth ? "see" : "hear"}.`);
  return { parts: [await sound(file, media.duration)], label: `${file.name} (${Math.ceil(media.duration)} s)` };
}

/** Resolves to `{parts, label}`, or fails with the reason in words. */
export async function readFile(file, model) {
  const url = URL.createObjectURL(file);
  try {
    return await partsAt(url, file, model);
  } finally {
    URL.revokeObjectURL(url);
  }
}
