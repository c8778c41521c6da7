# Qwen3.5-4B at the paper's layer. No published SAE is named.
model: Qwen/Qwen3.5-4B
data: [benchmark.yaml]
layers: [27]
reads: [turn_end, last]
features: [resid/27/turn_end]
probe: logistic
C: 0.1
merge: [mosscap+gandalf_summarization]
