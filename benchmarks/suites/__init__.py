"""One module for each topic. Its ``run(scratch)`` yields `Comparison` rows."""
