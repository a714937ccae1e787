"""The loop IR: formulas become statements, and statements are fused into loops."""
