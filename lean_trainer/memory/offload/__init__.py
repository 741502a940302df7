"""Moving the inputs of checkpointed layers to host memory or to disk until backward needs them."""
