# The paper's main table: Llama-3.1-8B-Instruct, raw features at layer 31 and SAE features at layer 27.
# The model is gated, and needs a GPU with 24 GB or more.
model: meta-llama/Llama-3.1-8B-Instruct
data: [benchmark.yaml]
layers: [19, 23, 25, 27, 31]
reads: [turn_end, last]  # On Llama 3 these are the paper's positions -5 and -1.
sae: llama-3.1-8b-instruct-andyrdt:resid_post_layer_27_trainer_1
features: [resid/31/turn_end]
probe: logistic
C: 0.1
merge: [mosscap+gandalf_summarization]
