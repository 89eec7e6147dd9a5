"""Runs the decoders that are built like Llama with few operations, since a GPU waits for the host to launch each."""
