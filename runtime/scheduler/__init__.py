"""What each step computes, and who holds which part of the KV cache. Ids and counts only, no torch."""
