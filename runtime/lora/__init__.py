"""LoRA adapters: reading them, caching them on the host and on the device, and describing them to a step."""
