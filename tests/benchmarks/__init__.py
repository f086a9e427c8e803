"""Run these from tests/, as `python -m benchmarks.NAME --help`. docs/benchmarks.md has the results."""
