"""Telling the user what a pipeline was found to do."""

from stillhouse import console
from stillhouse.models.modeling_stillhouse import Outputs
from stillhouse.targets.pipeline.observer import Findings


def describe(found: Findings) -> None:
    outputs, sample = Outputs(**found.reading), found.sample
    console.say(
        f"Pipeline: {found.kind}; replacing {found.component}, of {found.encoders[found.component]:,} parameters"
    )
    if others := [name for name in found.encoders if name != found.component]:
        is_largest = found.encoders[found.component] == max(found.encoders.values())
        which = "It is the largest of its text encoders" if is_largest else "It has other text encoders"
        console.say(f"  {which}; teacher.component can also be {' or '.join(others)}")
    console.say(f"  It reads {outputs.names}, for at most {outputs.max_len:,} tokens")
    if outputs.layers:
        console.say(
            f"  Of a short prompt's {sample['given']:,} positions, the denoiser gets {sample['text']:,} of text and "
            f"{sample['padding']:,} of padding"
        )
