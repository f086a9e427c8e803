import torch
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.targets import codec


@given(st.integers(0, 10**6), st.integers(1, 300), st.floats(1e-3, 1e3), st.booleans())
def test_int8_keeps_every_token_within_a_percent_or_so_despite_sinks_and_outlier_channels(
    seed, tokens, scale, constant
):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randn(tokens, 256, generator=generator) * torch.randn(256, generator=generator).exp()
    y[:, 7] += 80
    is_first = torch.arange(tokens) % 10 == 0
    y[is_first, 3] += 28_000
    y = scale * (y[:1].expand_as(y) if constant else y)

    stored = codec.CODECS["int8"].encode(y, is_first)
    errors = (codec.CODECS["int8"].decode(lambda name, rows: stored[name][rows], slice(None)) - y).norm(dim=1) / y.norm(
        dim=1
    )
    assert errors.mean() < 0.01
    assert errors.max() < 0.02
