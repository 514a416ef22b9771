"""How well the simulator predicts real runs: see docs/accuracy.md."""
