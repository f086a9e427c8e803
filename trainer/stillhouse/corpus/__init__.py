"""From users' files to examples: readers, chat rendering, token stores and the sampler."""
