"""Tiny models that have never seen their chat tokens."""

import tiny


def base_model(family="llama", **settings):
    """Its rows for <|im_start|> and <|im_end|> are the same as those of twenty others, as reserved tokens' are."""
    model = tiny.model(family, **settings)
    for layer in {model.get_input_embeddings(), model.get_output_embeddings()}:
        layer.weight.data[[1, 2, *range(420, 440)]] = layer.weight.data[2].clone()
    return model
