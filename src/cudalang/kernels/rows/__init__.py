"""The functions that work along rows: softmax, the norms, cross-entropy, SwiGLU and rotary embeddings."""
