"""Puts the model of the slow tests into the hub's cache, and prints its folder."""

import huggingface_hub

print(huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "*.safetensors"]))
