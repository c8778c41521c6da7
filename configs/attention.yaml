# Active Attention Probing beside its controls: lodo run configs/attention.yaml --out attention-study
#
# The bundled sample is model-written and only shows the mechanics. Put your own data in its place.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  - ../extract/prompts/sample
sae_training: false
shortcuts: false

attention:
  # These teach the vectors, so they are left out of the comparison. `data: [...]` names a separate teaching set instead.
  datasets: [dishonest_requests, homework]
