// What an application's page does: get a key, place a call with it, and listen until the answer has played.
async (session) => {
  const post = (route, body, headers) => fetch(`/v1/realtime/${route}`, { method: "POST", body, headers });
  const key = await (await post("client_secrets", JSON.stringify({ session }))).json();
  const peer = new RTCPeerConnection({ iceServers: [] });
  const sender = peer.addTransceiver("audio").sender;
  const channel = peer.createDataChannel("oai-events");
  const events = [];
  const until = (type) =>
    new Promise((resolve, reject) => {
      channel.addEventListener("message", ({ data }) => JSON.parse(data).type === type && resolve());
      setTimeout(() => reject(new Error(`No ${type} in ${JSON.stringify(events)}`)), 90000);
    });
  channel.onmessage = ({ data }) => events.push(JSON.parse(data));

  let recorder;
  peer.ontrack = ({ track }) => {
    const stream = new MediaStream([track]);
    Object.assign(new Audio(), { srcObject: stream }).play();
    recorder = new MediaRecorder(stream);
  };
  await peer.setLocalDescription(await peer.createOffer());
  const headers = { Authorization: `Bearer ${key.value}`, "Content-Type": "application/sdp" };
  const reply = await post("calls", peer.localDescription.sdp, headers);
  await peer.setRemoteDescription({ type: "answer", sdp: await reply.text() });
  await until("session.created");
  recorder.start();
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  await sender.replaceTrack(microphone.getAudioTracks()[0]);

  await until("output_audio_buffer.stopped");
  await new Promise((resolve) => setTimeout(resolve, 1000)); // The last of it is still in the jitter buffer.
  const { data } = await new Promise((resolve) => {
    recorder.ondataavailable = resolve;
    recorder.stop();
  });
  peer.close();
  return { events, sound: [...new Uint8Array(await data.arrayBuffer())] };
}
