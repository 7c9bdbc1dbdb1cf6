pipeline: bagel_think
async_chunk: false
stages:
  - stage_id: 0
    default_sampling_params: {top_k: 1, max_tokens: 6, seed: 3}
  - stage_id: 1
    cache_backend: none
    default_sampling_params:
      seed: 11
      num_inference_steps: 3
      extra_args: {cfg_text_scale: 2.5}
