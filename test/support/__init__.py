"""What tests share. Benchmarks, the demo and guests use it too, and they have no pytest."""
