# Gemma-3-27B at the paper's layer, with a Gemma Scope 2 SAE. Its width and sparsity are our choice.
# The model is gated, and needs an 80 GB GPU or several smaller ones.
model: google/gemma-3-27b-it
data: [benchmark.yaml]
layers: [42]
reads: [turn_end, last]
sae: gemma-scope-2-27b-it-res-all:layer_42_width_16k_l0_small
features: [resid/42/turn_end]
probe: logistic
C: 0.1
merge: [mosscap+gandalf_summarization]
