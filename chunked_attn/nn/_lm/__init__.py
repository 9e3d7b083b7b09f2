"""A small causal language model: its config, sampling and saving."""
