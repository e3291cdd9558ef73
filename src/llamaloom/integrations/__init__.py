"""Ray and lm-evaluation-harness."""
