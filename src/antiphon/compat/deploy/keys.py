"""What becomes of each of vLLM-Omni's settings. A flag and a YAML key of the same name are one setting."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, Literal

from antiphon.generation.parsers.markup import CALLS, REASONING
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.limits import Limits, MediaAccess


def _by_name(table: Mapping[str, str]) -> dict[str, str]:
    return {name: reason for reason, names in table.items() for name in names.split()}


OURS: dict[str, Any] = {
    field.name: field.type for kind in (EngineConfig, Limits, MediaAccess) for field in fields(kind)
}
del OURS["placement"], OURS["pins"], OURS["stage_shares"]  # Worked out, never given
PIPELINES = (
    *("qwen3_omni_moe", "qwen3_omni_moe_thinker_only", "minicpmo_4_5"),
    *("bagel", "bagel_think", "bagel_single_stage"),
)
_CHOICES = {
    "pipeline": ("auto", *PIPELINES),
    "reasoning_parser": ("auto", "none", *REASONING),
    "tool_call_parser": ("auto", "none", *CALLS),
}
OURS |= {"max_step_seconds": int} | {name: Literal[each] for name, each in _CHOICES.items()}
# The flags that only `antiphon serve` has
SERVER: dict[str, Any] = {
    **dict.fromkeys(("api_key", "served_model_name", "allowed_origins"), list[str]),
    **dict.fromkeys(("host", "stun_server", "turn_model", "voices_dir"), str),
    **dict.fromkeys(("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_ciphers"), str),
    **dict.fromkeys(("enable_ssl_refresh", "enable_request_id_headers", "disable_uvicorn_access_log"), bool),
    **dict.fromkeys(("port", "max_concurrent_requests", "min_concurrent_requests"), int),
    "ssl_cert_reqs": Literal[0, 1, 2],
    "shutdown_timeout": float,
}
SOURCES = ("deploy_config", "stage_configs_path", "stage_overrides")
TRANSLATED = ("cache_backend", "override_generation_config", "max_sessions", "idle_ttl_s")
HONOURED = (*OURS, *SERVER, *SOURCES, *TRANSLATED)
ALIASES = {
    "max_batch_size": "max_num_seqs",
    "quantization_config": "quantization",
    "worker_backend": "distributed_executor_backend",
}
VALUE_ALIASES = {
    "dtype": {"float": "float32"},
    "load_format": dict.fromkeys(("safetensors", "fastsafetensors", "runai_streamer"), "auto"),
    "model_impl": {"vllm": "antiphon"},
    "distributed_executor_backend": {"multi_process": "mp"},
}
AMOUNTS = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")
STORED_QUANTIZATIONS = ("awq", "awq_marlin", "compressed-tensors")  # A checkpoint announces these itself.

NEEDLESS = _by_name(
    {
        "work is spread by devices, num_replicas and tensor_parallel_size alone": """num_gpus
            pipeline_parallel_size data_parallel_size enable_expert_parallel
            ulysses_degree ulysses_mode ring_degree allgather_degree sequence_parallel_size use_hsdp
            hsdp_shard_size hsdp_replicate_size vae_patch_parallel_size vae_parallel_mode
            disable_custom_all_reduce mm_encoder_tp_mode cfg_parallel_size""",
        "the stages choose their own transport, and their chunks of speech": """connectors edges runtime
            input_connectors output_connectors
            shm_threshold_bytes batch_timeout process active_stream_window omni_kv_config api_server_count
            omni_lb_policy omni_heartbeat_timeout""",
        "the checkpoint decides what its stages are": """stage_type model_stage model_arch model_class_name
            worker_cls worker_type scheduler_cls engine_output_type engine_input_source hf_config_name
            custom_process_input_func custom_process_next_stage_input_func prompt_expand_func
            cfg_kv_collect_func final_output final_output_type is_comprehension requires_multimodal_data
            config_format tokenizer_mode interleave_mm_strings""",
        "they tune vLLM's own engine": """model_runner moe_backend compilation_config async_scheduling
            enable_chunked_prefill max_cudagraph_capture_size cudagraph_capture_sizes block_size swap_space
            attention_backend attention_config mm_encoder_attn_backend enable_flashinfer_autotune
            disable_hybrid_kv_cache_manager skip_mm_profiling mm_processor_cache_gb mm_processor_cache_type
            disable_mm_preprocessor_cache additional_config diffusion_attention_backend step_execution
            diffusion_attention_config diffusion_compile_granularity vae_use_slicing vae_use_tiling
            vae_fast_path request_batch_max_wait_ms enable_multithread_weight_load num_weight_load_threads
            disable_multithread_weight_load safetensors_load_strategy structured_outputs_config lora_backend
            optimization_level runner max_logprobs disable_frontend_multiprocessing
            lora_scale long_prefill_token_threshold prefix_caching_hash_algo disable_cascade_attn
            disable_chunked_mm_input max_parallel_loading_workers model_loader_extra_config stream_interval
            performance_mode kernel_config use_tqdm_on_load renderer_num_workers fa_deterministic
            diffusion_compile_dynamic enable_broadcast_weight_load""",
        "conversations keep to Antiphon's own limits": """disconnect_grace_s reaper_interval_s warmup_frames
            resume_replay_ttl_s resume_replay_max_bytes_per_session max_pending_input_bytes_per_session
            max_pending_turns_per_session completed_append_cache_size server_vad_model_path""",
        "metrics and usage are always on, and the log goes to standard error": """log_stats disable_log_stats
            log_file enable_log_requests disable_log_requests uvicorn_log_level max_log_len
            enable_prompt_tokens_details enable_orch_monitor enable_cache_dit_summary disable_fastapi_docs
            disable_access_log_for_endpoints enable_log_outputs log_error_stack log_config_file""",
        "--allowed-origins permits every method and header": "allowed_methods allowed_headers",
        "no code from a checkpoint is ever run": "trust_remote_code code_revision",
        "loading has no time limit": "init_timeout stage_init_timeout init_sleep_seconds",
        "the worker inherits the server's environment, so set them there": "env",
        "a seed belongs in a request, or in default_sampling_params": "seed",
        "--step-cache is the one setting of step caching": "cache_config",
    }
)
# Each is refused only if it asks for something.
REFUSED = _by_name(
    {
        "run one `antiphon serve` for all the stages; for more hosts, add --ray-address": """
            stage_id headless omni_master_address omni_master_port omni_replica_address omni_dp_size_local
            replica_id strategy_config kv_transfer_config nnodes node_rank master_addr master_port""",
        "merge the adapter into the checkpoint": "enable_lora lora_modules lora_path max_loras max_lora_rank",
        "use --quantization or a smaller --max-model-len to save memory": """cpu_offload_gb kv_cache_dtype
            enable_cpu_offload enable_layerwise_offload enable_distributed_layerwise_offload
            diffusion_offload_config diffusion_kv_cache_dtype diffusion_quantization_config""",
        "put the files that you want in a folder, and serve that": """tokenizer tokenizer_revision
            hf_overrides rope_scaling""",
        "send a key in the Authorization header, and no cookies": "allow_credentials",
        "set it in the checkpoint's preprocessor_config.json": "min_pixels max_pixels",
        "use --media-io-kwargs": "fps video_pruning_rate",
        "use --limit-mm-per-prompt": "language_model_only",
        "use --kv-cache-memory-bytes": "num_gpu_blocks_override",
        "use --max-concurrent-requests": "max_num_queued_reqs max_num_queued_tokens",
        "have clients send `stream_options.include_usage`": "enable_force_include_usage",
        "use `pipeline: bagel_think`": "think",
        "set HF_HOME": "download_dir",
        "set HF_TOKEN": "hf_token",
        "use --voices-dir": "custom_voice_dir",
        "use --override-generation-config": "generation_config subtalker_sampling_params",
        "give it in default_sampling_params": "flow_shift",
        "use --trace": "profiler_config enable_ar_profiler enable_diffusion_pipeline_profiler",
        "give its settings as flags, or in a --deploy-config file": "config",
        "stop the server to free its memory": "enable_sleep_mode",
        "do that in a reverse proxy": "root_path middleware uds",
        "leave it out, as Antiphon has no such feature": """speculative_config forced_aligner task_type
            scheduling_policy otlp_traces_endpoint tool_parser_plugin reasoning_parser_plugin
            logits_processors skip_tokenizer_init enable_server_load_tracking""",
    }
)
KNOWN = {*HONOURED, *ALIASES, *NEEDLESS, *REFUSED}


def amount(text: str) -> int | None:
    """As in vLLM, 8k is 8,000 and 8K is 8,192, and -1 or auto leaves the choice to the server."""
    if text in ("-1", "auto"):
        return None
    number, unit = (text[:-1], text[-1]) if re.fullmatch(r"\d+(\.\d+)?[kmgKMG]", text) else (int(text), "")
    scale = (1000 if unit.islower() else 1024) ** ("kmg".index(unit.lower()) + 1) if unit else 1
    if (value := round(float(number) * scale)) < 1:
        raise ValueError(text)
    return value


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def nearest(name: str, names: Iterable[str], cutoff: float) -> str | None:
    return next(iter(get_close_matches(name, sorted(names), 1, cutoff)), None)
