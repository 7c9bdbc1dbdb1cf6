// The level meter: sound written as square notes on a four-line staff. Louder is higher.

const BEAT_MS = 90;
const [NOTE, ADVANCE, LINE_GAP] = [6, 7, 10]; // In CSS pixels
const [QUIETEST_DB, LOUDEST_DB] = [-46, -6];
const PITCHES = 7; // Four lines and three spaces

/** `voices` maps a CSS colour to a function that gives that voice's level now. */
export function runStaff(canvas, voices) {
  const pen = canvas.getContext("2d");
  const still = matchMedia("(prefers-reduced-motion: reduce)");
  let beats = []; // The newest first

  function paint(colour) {
    canvas.style.color = colour; // A canvas cannot resolve CSS variables itself.
    pen.fillStyle = getComputedStyle(canvas).color;
  }

  function draw() {
    const { clientWidth: width, clientHeight: height } = canvas;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    pen.scale(devicePixelRatio, devicePixelRatio);
    const bottom = Math.round((height + 3 * LINE_GAP) / 2);
    const top = (pitch) => bottom - (pitch * LINE_GAP + NOTE) / 2;
    paint("var(--red)");
    pen.globalAlpha = 0.3;
    for (let line = 0; line < 4; line++) pen.fillRect(0, bottom - line * LINE_GAP, width, 1);
    Object.keys(voices).forEach((colour, voice) => {
      paint(colour);
      beats.forEach((pitches, age) => {
        if (pitches[voice] < 0) return;
        const x = width - (age + 1) * ADVANCE;
        pen.globalAlpha = Math.max(0, Math.min(1, x / 80));
        const [y, before] = [top(pitches[voice]), beats[age + 1]?.[voice]];
        pen.fillRect(x, y, NOTE, NOTE + 1);
        // A hairline ties it to the note before, as in a neume.
        if (before >= 0) pen.fillRect(x - 1, Math.min(y, top(before)), 1, Math.abs(y - top(before)) + NOTE + 1);
      });
    });
  }

  function pitch(level) {
    const share = (20 * Math.log10(level()) - QUIETEST_DB) / (LOUDEST_DB - QUIETEST_DB);
    return Math.min(PITCHES - 1, Math.floor(share * PITCHES));
  }

  const sounds = (pitches) => pitches.some((pitch) => pitch >= 0);
  setInterval(() => {
    const beat = Object.values(voices).map(pitch);
    // In a long silence the staff stands still.
    if (!sounds(beat) && !beats.slice(0, 6).some(sounds)) return;
    beats = [beat, ...beats].slice(0, still.matches ? 1 : canvas.clientWidth / ADVANCE);
    draw();
  }, BEAT_MS);
  new ResizeObserver(draw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").onchange = draw;
}
