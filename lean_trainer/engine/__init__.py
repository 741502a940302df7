"""One optimizer step: what it runs under, its objective, its checks, and its evaluation."""
