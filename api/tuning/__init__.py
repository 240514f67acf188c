"""`llmctl tune`. `command.py` checks the arguments, and `search.py` holds the loop."""
