"""Back ends turn one step's tensors into logits."""
