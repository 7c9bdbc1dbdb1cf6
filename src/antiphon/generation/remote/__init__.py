"""Generate, done by another server that speaks OpenAI's API: Ollama, llama.cpp, vLLM or a hosted one."""
