"""Reading torch files and plain pickles without importing torch or calling anything that they name."""
