"""`fit`: an engine file from measured runs."""
