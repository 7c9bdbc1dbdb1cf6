stage_args:
  - stage_id: 0
    runtime: {devices: "0,1", max_batch_size: 5}
    engine_args:
      model_stage: thinker
      model_arch: Qwen3OmniMoeForConditionalGeneration
      tensor_parallel_size: 2
      enforce_eager: true
      enable_prefix_caching: false
    final_output: true
    default_sampling_params: {seed: 8, detokenize: True}
runtime:
  enabled: true
