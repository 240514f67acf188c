"""An engine folder: its manifest and program, opening and verifying it, the choice of back end. No torch."""
