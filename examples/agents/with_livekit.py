"""A LiveKit voice agent with a tool. `console` uses the microphone and the speaker, and `dev` joins rooms.

pip install "livekit-agents[openai]"
python with_livekit.py console
"""

import os

from livekit.agents import Agent, AgentServer, AgentSession, JobContext, cli, function_tool
from livekit.plugins.openai.realtime import RealtimeModel

URL = os.environ.get("REALTIME_URL", "ws://127.0.0.1:8000/v1/realtime")
server = AgentServer()


class Assistant(Agent):
    def __init__(self) -> None:
        super().__init__(
            instructions="You are a voice assistant. Be brief. For the weather, always call get_weather."
        )

    @function_tool
    async def get_weather(self, city: str) -> str:
        """Get the current weather in a city."""
        return f"It is raining in {city}, and 12 degrees."


def new_session() -> AgentSession:
    """Antiphon takes the turns, so none of LiveKit's own detectors is needed."""
    model = RealtimeModel(base_url=URL, api_key="unused")
    return AgentSession(llm=model, vad=None, turn_handling={"turn_detection": "realtime_llm"})


@server.rtc_session()
async def join(context: JobContext) -> None:
    await new_session().start(Assistant(), room=context.room, record=False)


if __name__ == "__main__":
    cli.run_app(server)
