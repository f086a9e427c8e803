"""What `harness.launch_many` launches: it runs each command as main.py would, and keeps what each printed."""

import gc
import io
import json
import os
import sys
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path

from stillhouse import cli, console
from stillhouse.commands.exits import reporting_failures
from stillhouse.errors import Failure


def main(jobs):
    console.quiet_libraries()
    import faults
    from stillhouse.training import run_folder

    run_folder.plot = lambda runs, path: path.write_text(repr(runs))  # as in conftest.py

    results = {}
    for name, arguments in json.loads(jobs.read_text("utf-8")).items():
        with ExitStack() as stack, redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
            for fault, settings in (
                pair for argument in arguments if isinstance(argument, dict) for pair in argument.items()
            ):
                stack.enter_context(getattr(faults, fault)(**settings))
            try:
                cli.execute([argument for argument in arguments if not isinstance(argument, dict)])
            except Failure as error:
                print(f"error: {error}")
                if "run the same command again" in str(error):  # one rank's alone, so the job must end
                    raise
        results[name] = output.getvalue()
        gc.collect()  # or the next command would find this one's model on the card
        gc.freeze()  # so that later collections skip what the libraries hold
    if os.environ.get("RANK", "0") == "0":
        jobs.with_name("results.json").write_text(json.dumps(results))
    sys.exit(0)


if __name__ == "__main__":
    with reporting_failures():
        main(Path(sys.argv[1]))
