# A small model on 300 random prompts from each of seven datasets. It needs no GPU, no login and no clone.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  - path: benchmark.yaml
    only: [yanismiraoui, gandalf_summarization, jayavibhav, safeguard, deepset, dolly_15k, 10k_prompts_ranked]
    sample: 300
