"""The benchmarks behind `./dev bench`. docs/performance.md has the method and the figures."""
