"""From logits to tokens: sampling, penalties, beams and speculation."""
