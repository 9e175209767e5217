# The test runs that CI leaves out: one is long, and the other needs 256 free hugepages of 2 MiB.
.PHONY: soak test-hugepages

soak:
	@MAKEFLAGS= scripts/test.sh races soak

test-hugepages:
	@MAKEFLAGS= scripts/test.sh hugepages
