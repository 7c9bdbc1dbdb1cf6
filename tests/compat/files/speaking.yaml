# Three stages on two cards. Files of this shape must keep loading.
pipeline: minicpmo_4_5
session_mode: duplex
duplex_session:
  max_sessions: 6
  idle_ttl_s: 90.5
  warmup_frames: 2
trust_remote_code: true
dtype: bfloat16
connectors:
  pipe:
    name: SharedMemoryConnector
    extra: {codec_chunk_frames: 20}
stages:
  - stage_id: 0
    devices: "0"
    max_num_seqs: 6
    max_model_len: 6000
    gpu_memory_utilization: 0.5
    limit_mm_per_prompt: {image: 40, video: 0}
    media_io_kwargs:
      video: {fps: 0.5, num_frames: 12}
    default_sampling_params: &careful
      temperature: 3e-1
      top_k: 7
      max_tokens: 300
  - stage_id: 1
    devices: "1,2"
    num_replicas: 2
    max_num_seqs: 3
    max_model_len: 900
    gpu_memory_utilization: 0.25
    input_connectors: {from_stage_0: pipe}
    default_sampling_params:
      <<: *careful
      min_tokens: 20
      max_tokens: 700
  - stage_id: 2
    enforce_eager: true
    default_sampling_params: {max_tokens: 50000}
platforms:
  cuda:
    stages:
      - {stage_id: 0, kv_cache_memory_bytes: 3000}
      - {stage_id: 1, kv_cache_memory_bytes: 500}
  npu:
    stages:
      - {stage_id: 0, only_an_npu_knows_this: 1}
