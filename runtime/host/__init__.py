"""The machine, the store, files, deadlines and progress. No torch."""
