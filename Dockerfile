# One image for the server and for Ray's nodes. On Linux, torch's wheel brings its own CUDA libraries.
FROM python:3.11-slim

# Triton compiles its launchers when a worker starts on a GPU.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

WORKDIR /tmp/antiphon
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt ".[ray]" && rm -rf /tmp/antiphon

RUN useradd --create-home --uid 1000 antiphon
USER 1000
WORKDIR /home/antiphon
RUN mkdir -p .cache .local/share/antiphon
# Models and what shortens a start; saved voices
VOLUME ["/home/antiphon/.cache", "/home/antiphon/.local/share/antiphon"]

EXPOSE 8000
# A container cannot know who reaches its port, so it needs a key: an empty one stops the start.
ENTRYPOINT ["sh", "-c", "VLLM_API_KEY=$VLLM_API_KEY exec antiphon serve --host 0.0.0.0 \"$@\"", "antiphon"]
