"""What an export says, in the model's metadata, of how transformers would train it."""

TASK = "graphshard.task"
#: A name that `--loss` takes. A model that has a task and lacks this has no default loss.
LOSS = "graphshard.loss"
#: The ids of the start token and of padding, if the decoder's input is the labels shifted right.
DECODER_TOKENS = "graphshard.decoder_tokens"
DECODER_INPUT = "decoder_input_ids"
#: The labels of a span, and the outputs that they index.
POSITIONS, SPAN_LOGITS = ("start_positions", "end_positions"), ("start_logits", "end_logits")
#: The usual names of a classifier's output, of a pooled vector, and of a vector for each token.
LOGITS, EMBEDDING = "logits", "sentence_embedding"
HIDDEN_STATES = "last_hidden_state", "token_embeddings"
