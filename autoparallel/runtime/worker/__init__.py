"""The code that runs in a worker process: the native and segment executors, providers and resident tensors."""
