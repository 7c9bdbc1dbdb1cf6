session_mode: turn
max_num_seqs: 9  # The stage's own value, in the base, outranks this.
base_config: speaking.yaml
stages:
  - stage_id: 0
    max_model_len: null
    default_sampling_params: {top_k: 2}
