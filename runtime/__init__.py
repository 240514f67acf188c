"""Everything that runs a model: its definition, kernels, back ends and the executor."""
