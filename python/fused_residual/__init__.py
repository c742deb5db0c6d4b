"""Fused activation-plus-residual operations that are safe to run in place."""
