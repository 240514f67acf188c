"""Records and corpora: reading prompt files and data sets. No torch."""
