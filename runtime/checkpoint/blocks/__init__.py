"""The specs of blocks: what each stores, how ranks split it and what it costs. `models/blocks/` runs them."""
