"""Things that go wrong at a chosen step, on a chosen rank."""

import errno
import gc
import os
import signal
import time
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
from torch.overrides import TorchFunctionMode

from stillhouse.corpus import store
from stillhouse.corpus.batching import deal
from stillhouse.corpus.sampler import Draw
from stillhouse.engine import checkpoints, host_limits
from stillhouse.engine.backends.plain import Backend
from stillhouse.models.streaming import Stream
from stillhouse.targets.teacher import Teacher
from stillhouse.training import results
from stillhouse.training.feeding import Feeder
from stillhouse.training.memory import Estimate
from stillhouse.training.step import Stepper


def _during(step, context):
    """Runs that step inside `context(stepper, draws)`."""
    take = Stepper.take

    def disturbed(self, number, draws, *rest):
        with context(self, draws) if number == step else nullcontext():
            return take(self, number, draws, *rest)

    return patch.object(Stepper, "take", disturbed)


def _in_backward(step, rank, action):
    def hook(stepper, draws):
        return (
            stepper.backend.parameters[-1].register_hook(lambda _: action())
            if stepper.ranks.rank == rank
            else nullcontext()
        )

    return _during(step, hook)


def killed_in_step(step, rank=0):
    return _in_backward(step, rank, psutil.Process().kill)


def signalled(step, name, rank=0):
    return _in_backward(step, rank, lambda: signal.raise_signal(signal.Signals[name]))


def launcher_terminated(step):
    def terminate():
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(1)

    return _in_backward(step, 0, terminate)


def exception(step, rank):
    def fail():
        raise ValueError("a planted exception")

    return _in_backward(step, rank, fail)


def out_of_memory(step, above, rank=0, where="backward"):
    """From that step on, a micro-batch of more than `above` tokens fails, half-way through that pass."""
    take = Stepper.take

    def disturbed(self, number, *rest):
        tokens = []

        def fail(*_):
            if number >= step and self.ranks.rank == rank and tokens[-1] > above:
                raise torch.OutOfMemoryError("planted")

        def collate(examples, real=self.task.collate):
            tokens.append(sum(len(example.ids) for example in examples))
            return real(examples)

        layer = self.task.module.model.model.layers[0].mlp.up_proj
        with (
            patch.object(self.task, "collate", collate),
            layer.weight.register_hook(fail) if where == "backward" else layer.register_forward_hook(fail),
        ):
            return take(self, number, *rest)

    return patch.object(Stepper, "take", disturbed)


def slow_preparation(seconds):
    """Tokenising outlasts the process group's timeout, which becomes a third of it."""
    write = store._write_entries

    def slowly(*given):
        time.sleep(seconds)
        return write(*given)

    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds / 3))
    return patch.object(store, "_write_entries", slowly)


def optimistic_estimate():
    return patch.object(Estimate, "peak", lambda *_: 0)


def _in_save(step, rank, action):
    save = checkpoints.save_tensors

    def disturbed(backend, folder):
        save(backend, folder)
        if f"{step:08d}" in folder.name and backend.ranks.rank == rank:
            action()

    return patch.object(checkpoints, "save_tensors", disturbed)


def killed_in_save(step, rank=0):
    return _in_save(step, rank, psutil.Process().kill)


def disk_full(step, rank=0):
    def fail():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return _in_save(step, rank, fail)


def spoiled_example(step, rank, factor):
    """Multiplies the loss of one of that rank's examples, and prints where the example comes from."""

    @contextmanager
    def spoil(stepper, draws):
        victim, read = deal(draws, stepper.ranks.size, 10**6, False)[rank][0][-1], Draw.read
        print(f"planted in {victim.read().source}")
        stepper.feeder._ready = None  # on a GPU, the first micro-batch was read during the step before

        def spoiled(draw):
            example = read(draw)
            weights = example.weights.where(example.weights == 0, example.weights * float(factor))
            return replace(example, weights=weights) if draw.row == victim.row else example

        with patch.object(Draw, "read", spoiled):
            yield

    return _during(step, spoil)


def card_reported_at_export():
    write = results.write_export

    def reported(*given):
        weights = [thing for thing in gc.get_objects() if type(thing) is torch.nn.Parameter]
        print(f"{sum(weight.is_cuda for weight in weights)} trained tensors are on the card")
        write(*given)

    return patch.object(results, "write_export", reported)


def card_nearly_full():
    """It only says so: no tiny model is large enough to fill a card."""
    says = {"mem_get_info": lambda device=None: (2**16, 6 * 2**30), "set_per_process_memory_fraction": lambda *_: None}
    return patch.multiple(torch.cuda, **says)


def settings_reported():
    """Prints, at the teacher's first pass and at each backward pass, what torch is set to."""
    fractions, forward, backward = [], Teacher.forward, Backend.backward
    cap = torch.cuda.set_per_process_memory_fraction

    def report(where):
        strictness = "lenient" if torch.is_deterministic_algorithms_warn_only_enabled() else "strict"
        kernels = strictness if torch.are_deterministic_algorithms_enabled() else "off"
        print(f"{where}: {kernels}, workspace {os.getenv('CUBLAS_WORKSPACE_CONFIG')}, {len(fractions)} cap")

    stack = ExitStack()
    stack.enter_context(patch.object(Teacher, "forward", lambda *given: report("teacher") or forward(*given)))
    stack.enter_context(patch.object(Backend, "backward", lambda *given: report("step") or backward(*given)))
    stack.enter_context(
        patch.object(torch.cuda, "set_per_process_memory_fraction", lambda *given: fractions.append(1) or cap(*given))
    )
    return stack


@contextmanager
def in_a_container(limit):
    """It has so many bytes of host memory free. Prints the name of each weight that is read from its file."""
    for name, text in {"own": "0::/", "memory.max": str(limit), "memory.stat": ""}.items():
        Path(name).write_text(text)
    from_file = Stream._from_file
    with (
        patch.multiple(host_limits, OWN_GROUPS=Path("own"), MOUNT=Path()),
        patch.object(
            Stream, "_from_file", lambda self, name: print(f"read: {name}\n", end="") or from_file(self, name)
        ),
    ):
        yield


def uploads_reported():
    """Prints how each tensor of a micro-batch goes to the GPU."""
    inputs, pinned = Feeder.inputs, []

    class Reporting(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords := keywords or {}))
            if function is torch.Tensor.pin_memory:
                pinned.append(result)
            elif function is torch.Tensor.to and arguments[0].is_cpu and result.is_cuda:
                memory = "pinned" if any(arguments[0] is tensor for tensor in pinned) else "pageable"
                print(f"upload: {memory}, {'non-blocking' if keywords.get('non_blocking') else 'blocking'}")
            return result

    def watched(*given):
        with Reporting():
            return inputs(*given)

    return patch.object(Feeder, "inputs", watched)


def operation_without_a_deterministic_kernel():
    """`put_` has none, on any device."""
    forward = Backend.forward

    def with_it(self, *inputs):
        torch.zeros(2, device=self.ranks.device).put_(*(torch.zeros(1, dtype=t).cuda() for t in (torch.long, None)))
        return forward(self, *inputs)

    return patch.object(Backend, "forward", with_it)
