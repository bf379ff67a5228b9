"""The passes, one a file. `graphshard.passes.pipeline` gives their order."""
