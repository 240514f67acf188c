"""Finding a model, and what its folder declares: config, family, limits, shards and formats. No torch."""
