// Runs before the page. It records whatever is connected to the loudspeakers, and notes breaches of the policy.

window.breaches = [];
addEventListener("securitypolicyviolation", (event) => breaches.push(`${event.violatedDirective} ${event.blockedURI}`));

const connect = AudioNode.prototype.connect;
AudioNode.prototype.connect = function (target, ...rest) {
  if (target instanceof AudioDestinationNode) {
    const tap = new MediaStreamAudioDestinationNode(this.context, { channelCount: 1 });
    const steady = new ConstantSourceNode(this.context, { offset: 0 }); // So that silence is recorded too
    connect.call(this, tap);
    connect.call(steady, tap);
    steady.start();
    const recorder = new MediaRecorder(tap.stream, { mimeType: "audio/webm;codecs=pcm" });
    recorder.start();
    window.outputSeconds = () => this.context.currentTime;
    window.takeOutput = () =>
      new Promise((resolve) => {
        const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result.split("base64,")[1]) });
        recorder.ondataavailable = ({ data }) => reader.readAsDataURL(data);
        recorder.stop();
      });
  }
  return connect.call(this, target, ...rest);
};
