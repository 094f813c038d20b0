"""An answer as people and tables get it: its words, columns and drawing, and steadied on video."""
